"""The arguments that the estimators have in common."""

from typing import Any, Literal

from betahat.cov import Cov, check_cov
from betahat.data.arguments import ArgumentResolver
from betahat.data.dataframes import DataFrameAdapter, is_table
from betahat.data.time.options import Freq
from betahat.errors import InputError, InputTypeError
from betahat.validation import check_choice

type MissingPolicy = Literal["drop", "raise"]


class ModelInputs:
    """One call's arguments, as the user passed them. `ols` documents each.

    Attributes:
        formula: The formula, or None for a call with (y, X).
        X: The regressors, or the formula's data.
    """

    __slots__ = (
        "X",
        "absorb",
        "by",
        "cov",
        "formula",
        "freq",
        "intercept",
        "missing",
        "time",
        "weights",
        "y",
    )

    def __init__(
        self,
        *,
        y: Any,
        X: Any,
        data: Any = None,
        intercept: bool = True,
        weights: Any = None,
        cov: Cov = "classical",
        missing: MissingPolicy = "drop",
        by: Any = None,
        time: Any = None,
        freq: Freq = None,
        absorb: Any = None,
    ) -> None:
        check_cov(cov)
        check_choice("missing", missing, ("drop", "raise"))
        self.formula = y if isinstance(y, str) else None
        if data is not None and (X is not None or self.formula is None):
            raise InputTypeError("Call with (formula, data) or with (y, X), not a mix of the two.")
        self.y = y
        self.X = X if data is None else data
        if isinstance(self.X, str):
            if self.formula is not None and "~" in self.formula:
                raise InputTypeError(
                    f"The data must be a table, not the text {self.X!r}. If that is a file, read "
                    "it first, for example with pandas.read_csv."
                )
            raise InputTypeError("The formula comes first and the data second: ('y ~ x', data).")
        if not intercept and self.formula is not None:
            raise InputError("intercept=False is for (y, X). In a formula, write 'y ~ x - 1'.")
        self.intercept = bool(intercept)
        self.weights = weights
        self.cov = cov
        self.missing = missing
        self.by = by
        self.time = time
        self.freq = freq
        self.absorb = absorb

    def make_resolver(self) -> ArgumentResolver:
        """Return a resolver that looks up column names in the call's table, if it has one."""
        has_table = self.formula is not None or is_table(self.X)
        return ArgumentResolver(DataFrameAdapter(self.X) if has_table else None)
