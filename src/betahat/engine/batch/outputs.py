"""The `outputs` keyword: which attributes the first pass of a batch computes."""

from collections.abc import Sequence
from typing import NamedTuple

from betahat.engine.batch.problem import BatchKind
from betahat.errors import InputError, InputTypeError
from betahat.validation import format_names

type Outputs = str | Sequence[str] | None

_NARROW_RECORD_NAMES = ("params", "nobs", "rank", "status", "df_model")
_STATISTIC_NAMES = (
    *("bse", "tvalues", "pvalues", "df_resid", "rss", "ess", "tss", "sigma", "scale"),
    *("rsquared", "rsquared_adj", "rsquared_within", "fvalue", "f_pvalue"),
)


class OutputSelection(NamedTuple):
    """What to compute during the call. The default is that of `outputs=None`."""

    has_statistics: bool = True  # otherwise the records are narrow
    row_names: tuple[str, ...] = ()  # the attributes that have a value for each row


DEFAULT_OUTPUTS = OutputSelection()


def select_outputs(outputs: Outputs, kind: BatchKind) -> OutputSelection:
    """Validate the user's `outputs`. Raise InputError for a name that `kind` does not have."""
    if outputs is None:
        return DEFAULT_OUTPUTS
    names = [outputs] if isinstance(outputs, str) else outputs
    if not isinstance(names, list | tuple | set | frozenset) or not all(
        isinstance(name, str) for name in names
    ):
        raise InputTypeError(
            f"outputs must be a list of attribute names, such as ['params'], not {outputs!r}."
        )
    row_names = ("resid", "predicted") if kind == "windows" else ("resid",)
    valid_names = (*_NARROW_RECORD_NAMES, *row_names, *_STATISTIC_NAMES)
    for name in names:
        if name not in valid_names:
            raise InputError(
                f"outputs has the unknown name {name!r}. Choose from "
                f"{format_names(valid_names, max_count=len(valid_names))}."
            )
    return OutputSelection(
        has_statistics=any(name in _STATISTIC_NAMES for name in names),
        row_names=tuple(name for name in row_names if name in names),
    )
