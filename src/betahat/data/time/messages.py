"""Error messages about periods, and the summary's description of them."""

from typing import NamedTuple

import numpy as np

from betahat.data.grouping import GroupIndex
from betahat.data.key_conversion import normalize_key_value
from betahat.data.keys import get_key_values
from betahat.data.time.frequency import FixedFrequency, Frequency
from betahat.data.time.values import TimeValues
from betahat.errors import InputError
from betahat.validation import format_row


class TimeStep(NamedTuple):
    """The step from `position` of `series` to the next position."""

    time: TimeValues
    series: GroupIndex
    position: int

    @property
    def rows(self) -> tuple[int, int]:
        """The earlier and the later row index."""
        earlier, later = self.series.rows[self.position : self.position + 2].tolist()
        return earlier, later

    def format_series(self) -> str:
        """Return text such as " of the series firm=3", or "" if there are no keys."""
        if not self.series.keys:
            return ""
        names = ", ".join(key.name for key in self.series.keys)
        value = normalize_key_value(get_key_values(self.series.keys, np.array(self.rows))[0])
        return f" of the series {names}={value!r}"

    def format_step(self) -> str:
        """Return text such as "'year' goes from 2000 to 2005"."""
        earlier, later = map(self.time.format_value, self.rows)
        return f"{self.time.key.name!r}{self.format_series()} goes from {earlier} to {later}"


def make_duplicate_period_error(
    step: TimeStep, frequency: Frequency, purpose: str, is_lag: bool
) -> InputError:
    """Return the error for two rows in one period. `purpose` names the term or statistic."""
    earlier, later = step.rows
    time = step.time
    if time.key.sort_keys[earlier] != time.key.sort_keys[later]:
        return InputError(
            f"{step.format_step()} in {format_row(later)}, within one period of "
            f"{frequency.label}, but {purpose} requires at most one row per period. Remove the "
            "extra row, pass a shorter freq=, or pass freq='rows' if the series differ in "
            "frequency."
        )
    remedy = (
        "specify the series key: lag(x, by=key)"
        if is_lag
        else "fit each series separately, or use cov=bh.Cluster(key)"
    )
    return InputError(
        f"{time.key.name!r} has the repeated time {time.format_value(later)} in "
        f"{format_row(later)}{step.format_series()}, so {purpose} has no unique previous row. In "
        f"a panel, {remedy}. Otherwise remove the duplicate, or pass freq='rows' to treat tied "
        "rows as consecutive periods in input order."
    )


def make_no_adjacent_rows_error(example: str, frequency: Frequency, step_gcd: int) -> InputError:
    """Return the error for a series in which every step is a gap.

    `example` describes one step, and `step_gcd` is the greatest common divisor of all of them.
    """
    has_integer_step = frequency == FixedFrequency(1) and step_gcd > 1
    remedy = f"freq={step_gcd}" if has_integer_step else "the period as freq="
    return InputError(
        f"No two rows are adjacent with a period of {frequency.label}: {example}. Pass {remedy}, "
        "or freq='rows' to count each row of a series as one period."
    )


def make_panel_error(term: str, evidence: str) -> InputError:
    """Return the error for a `term` that assumes one series, when `evidence` indicates a panel."""
    return InputError(
        f"{term} would cross series boundaries, because {evidence} indicates a panel. Specify the "
        "series key with by=, as in lag(x, by=key), and pass time=. If the rows are one series, "
        "pass time= or freq='rows'."
    )


def make_index_order_error(name: str) -> InputError:
    return InputError(
        f"The index level {name!r} does not increase by a constant step within each series, so "
        f"the rows may not be consecutive periods. Pass time={name!r}, or freq='rows' to use the "
        "row order."
    )


def format_time_note(name: str, frequency: Frequency, gap_count: int, *, is_inferred: bool) -> str:
    """Return the summary's line about the time column `name`."""
    gaps = {0: "no gaps", 1: "1 gap"}.get(gap_count, f"{gap_count:,} gaps")
    suffix = " (inferred)" if is_inferred else ""
    return f"Time: {name}, with a period of {frequency.label}{suffix} and {gaps}."
