"""Detect numbers such as 202412 or 2024.4 that encode a date in their digits."""

import numpy as np

from betahat.data.columns import Array, Integers
from betahat.errors import InputError

# Each field is (radix, minimum, maximum). A code lists its fields from the least significant.
_YEAR = (10_000, 1600, 2299)
_MONTH = (100, 1, 12)
_DAY_OF_MONTH = (100, 1, 31)
_DATE = (_DAY_OF_MONTH, _MONTH, _YEAR)
_SEXAGESIMAL = (100, 0, 59)
_CALENDAR_CODES = {
    "YYYYQ": ((10, 1, 4), _YEAR),
    "YYYYMM": (_MONTH, _YEAR),
    "YYYYWW": ((100, 0, 53), _YEAR),
    "YYMM": (_MONTH, (100, 0, 99)),
    "YYMMDD": (_DAY_OF_MONTH, _MONTH, (100, 0, 99)),
    "YYYYDDD": ((1000, 1, 366), _YEAR),
    "YYYYMMDD": _DATE,
    "YYYYMMDDhh": ((100, 0, 24), *_DATE),
    "YYYYMMDDhhmm": (_SEXAGESIMAL, (100, 0, 23), *_DATE),
    "YYYYMMDDhhmmss": (_SEXAGESIMAL, _SEXAGESIMAL, (100, 0, 23), *_DATE),
}
_DECIMAL_CODES = {"YYYY.Q": _CALENDAR_CODES["YYYYQ"], "YYYY.MM": _CALENDAR_CODES["YYYYMM"]}
_DECIMAL_TOLERANCE = 0.02  # in units of the last digit; allows for float32 rounding


def _is_valid_code(values: Integers | int, fields: tuple[tuple[int, int, int], ...]) -> bool:
    """Return whether all `values` consist of exactly these `fields`, each within its range."""
    for radix, minimum, maximum in fields:
        values, field = divmod(values, radix)
        if not np.all((minimum <= field) & (field <= maximum)):
            return False
    return not np.any(values)


def check_calendar_codes(times: Array, name: str) -> None:
    """Raise InputError if the sampled `times` are calendar codes whose last field wraps around.

    A step such as 202412 to 202501 would otherwise count as a gap. `times` has the shape of
    `StepSample.times`, and `name` is the name of the column.
    """
    is_decimal = times.dtype.kind == "f"
    if times.size == 0 or times.max() < 1000 or (is_decimal and np.abs(times).max() > 10_000):
        return
    for code, fields in (_DECIMAL_CODES if is_decimal else _CALENDAR_CODES).items():
        radix = fields[0][0]
        digits = np.rint(times * radix).astype(np.int64) if is_decimal else times
        if is_decimal and np.abs(times * radix - digits).max() > _DECIMAL_TOLERANCE:
            continue
        # Testing one value first rejects most codes without a pass over the sample.
        is_code = _is_valid_code(int(digits.max()), fields) and _is_valid_code(digits, fields)
        if is_code and digits.min() // radix != digits.max() // radix:
            raise InputError(
                f"{name!r} contains calendar codes ({code}) such as {times[0, 0]}, which are "
                "not evenly spaced. Convert them to dates, e.g. with pd.to_datetime or "
                "pd.PeriodIndex.from_fields, or pass freq='observed' if every period occurs in "
                "the table."
            )
