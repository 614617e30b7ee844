from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

class ColumnTable:
    def __init__(
        self, blocks: Sequence[object], weights: object | None, row_count: int
    ) -> None: ...
    def build_precision_table(self, regressor_count: int) -> NDArray[np.float64] | None: ...
    @property
    def row_count(self) -> int: ...
    @property
    def column_count(self) -> int: ...
