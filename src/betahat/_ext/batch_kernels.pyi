# Part of simd_kernels_<level>, which is built once for each SIMD level.

from collections.abc import Callable

type _Diagnostics = tuple[int, int, int, int, int, int, bool]
type _Poll = Callable[[], None]

RESPONSE_BLOCK_SIZE: int
ESTIMABILITY_TOLERANCES: dict[str, float]
OUTPUT_MODES: dict[str, int]
COLUMN_ROLES: dict[str, int]
FIT_FLAGS: dict[str, int]

def get_statistics_fields(has_decay: bool, is_robust: bool) -> list[tuple[str, str]]: ...
def fit_groups(
    problem: object, output: object, start: int, stop: int, poll: _Poll
) -> _Diagnostics: ...
def fit_each_response(
    problem: object, output: object, start: int, stop: int, poll: _Poll
) -> _Diagnostics: ...
def fit_windows(
    problem: object,
    output: object,
    start: int,
    stop: int,
    response_start: int,
    response_stop: int,
    poll: _Poll,
) -> _Diagnostics: ...
def partition_windows(problem: object, min_task_size: int) -> list[int]: ...
def measure_windows(problem: object, selection_mask: object) -> tuple[float, int]: ...
