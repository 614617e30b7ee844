"""An incremental regression, whose rows arrive in chunks and are not stored."""

import threading
from typing import Any, Self

from betahat.caller import get_caller_namespace
from betahat.cov import Cov
from betahat.data.arguments import ArgumentResolver
from betahat.data.chunks import ChunkDesignBuilder, DesignChunk
from betahat.data.dataframes import DataFrameAdapter, is_table
from betahat.data.design_builder import build_model_data
from betahat.data.formula.expressions import TIME_FUNCTIONS, list_called_names
from betahat.data.formula.parser import Formula, parse_formula
from betahat.data.inputs import MissingPolicy, ModelInputs
from betahat.data.lazy_sources import TableChunk
from betahat.engine.sufficient_statistics import KeyedMoments, SufficientStatistics
from betahat.errors import InputError, InputTypeError
from betahat.models.aliasing import warn_if_aliased
from betahat.results.fit import Fit
from betahat.results.state import LeastSquaresState
from betahat.validation import format_names


class Accumulator:
    """Fit incrementally: `Accumulator("y ~ x")` with `update(table)`, or `Accumulator()` with
    `update(y, X)`.

    Its state has size O(k²), and its fit is as accurate as that of `ols`, however the rows were
    split or merged. It is thread-safe, and can be pickled to move it between processes.

    Args:
        formula: The model, or None for chunks of (y, X).
        intercept: Whether `(y, X)` gets an intercept.
        weights: The name of a column of precision weights.
        missing: "drop" drops the rows with a missing value; "raise" raises InputError.
    """

    def __init__(
        self,
        formula: str | None = None,
        *,
        intercept: bool = True,
        weights: str | None = None,
        missing: MissingPolicy = "drop",
    ) -> None:
        if not (isinstance(formula, str | None) and isinstance(weights, str | None)):
            raise InputTypeError(
                "An Accumulator takes a formula, and the name of any weights. Pass the data, and "
                "weights that are a column, to update."
            )
        ModelInputs(y=formula, X=None, intercept=intercept, missing=missing)  # validates them
        self._formula = formula
        if parsed := self._parse_formula():
            for term in (*parsed.responses, *parsed.terms):
                if list_called_names(term) & TIME_FUNCTIONS:
                    raise InputError(
                        f"An Accumulator's chunks have no order in time, which {term.name} needs. "
                        "Make it a column, or pass ols a LazyFrame or Dataset."
                    )
        self._intercept = bool(intercept)
        self._weights = weights
        self._missing = missing
        # The statistics are immutable, so only replacing them needs the lock.
        self._statistics = SufficientStatistics()
        self._lock = threading.Lock()

    def _parse_formula(self) -> Formula | None:
        return None if self._formula is None else parse_formula(self._formula, (), False)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    @property
    def nobs(self) -> int:
        """The number of valid rows so far."""
        return self._statistics.nobs

    def update(self, y: Any, X: Any = None, *, weights: Any = None) -> Self:
        """Add a chunk of rows, and return this Accumulator. If it raises, nothing is added.

        Args:
            y: With a formula, the chunk's table. Otherwise its response.
            X: Without a formula, the chunk's regressors.
            weights: The chunk's weights, as a column or its name. They override the constructor's.
        """
        weights = self._weights if weights is None else weights
        if self._formula is None:
            chunk = self._build_array_chunk(y, X, weights)
        elif X is not None:
            raise InputTypeError("This Accumulator has a formula, so update takes one table.")
        else:
            chunk = self._build_formula_chunk(self._formula, y, weights)
        if chunk:
            self._add_statistics(
                SufficientStatistics.from_chunk(chunk, "double-double", self._missing)
            )
        return self

    def _build_array_chunk(self, y: Any, X: Any, weights: Any) -> DesignChunk | None:
        if isinstance(y, str) or (X is None and is_table(y) and len(DataFrameAdapter(y).names) > 1):
            raise InputTypeError(
                "This Accumulator has no formula, so update takes (y, X). For tables, create it "
                "with Accumulator('y ~ x')."
            )
        inputs = ModelInputs(y=y, X=X, intercept=self._intercept, weights=weights)
        data = build_model_data(inputs, allow_empty=True)
        return DesignChunk(data, data.design.spec.regressors) if data.design.row_count else None

    def _build_formula_chunk(self, text: str, table: Any, weights: Any) -> DesignChunk | None:
        adapter = DataFrameAdapter(table)
        if adapter.count_rows() == 0:
            return None
        arguments = ArgumentResolver(adapter)
        weights = arguments.resolve_numeric_column(weights, "weights")
        arguments.resolve_pandas_index()
        keyed_moments = self._statistics.keyed_moments
        if keyed_moments and keyed_moments.schema:
            formula, caller_objects = keyed_moments.schema[:2]
        else:
            names = arguments.get_unreferenced_names()
            formula = parse_formula(text, names, False, arguments.referenced_names)
            caller_objects = {}
        builder = ChunkDesignBuilder(
            formula, caller_objects, weights, cluster_key_names=(), missing=self._missing
        )
        return builder.build_with_observed_levels(TableChunk(table), get_caller_namespace)

    def merge(self, other: Accumulator) -> Self:
        """Add the rows of another Accumulator, and return this one.

        Args:
            other: An Accumulator of the same model. It is not modified.
        """
        if not isinstance(other, Accumulator):
            raise InputTypeError(f"Only an Accumulator can be merged, not {type(other).__name__}.")
        if self._parse_formula() != other._parse_formula() or self._intercept != other._intercept:
            raise InputError(
                f"The models differ, in a term or in their order: {self!r}, {other!r}."
            )
        self._add_statistics(other._statistics)
        return self

    def _add_statistics(self, statistics: SufficientStatistics) -> None:
        with self._lock:
            if self._statistics.keyed_moments and statistics.keyed_moments:
                _check_compatible(self._statistics.keyed_moments, statistics.keyed_moments)
            self._statistics = self._statistics.merge(statistics)

    def fit(self, cov: Cov = "classical") -> Fit:
        """Return the fit to the rows so far. It can test and predict, but has no residuals.

        Args:
            cov: Must be "classical", since a robust covariance needs the rows.
        """
        if cov != "classical":
            raise InputError(
                "An Accumulator keeps no rows, and a robust covariance needs them. Pass ols a "
                "source that it can read again, such as a LazyFrame or Dataset."
            )
        spec, solution = self._statistics.finalize_columns().solve()
        warn_if_aliased(spec, solution)
        return Fit(LeastSquaresState(spec, solution, rows=None))

    def __repr__(self) -> str:
        return f"<Accumulator of {self._formula or '(y, X)'!r}: {self.nobs:,} valid rows>"


def _check_compatible(first: KeyedMoments, second: KeyedMoments) -> None:
    if first.spec.is_weighted != second.spec.is_weighted:
        raise InputError("Some chunks have weights and others have none. Give them to all.")
    first_names, second_names = (
        [term.name for term in part.schema.formula.terms]
        if part.schema
        else sorted(part.spec.names)
        for part in (first, second)
    )
    if first_names != second_names:
        raise InputError(
            f"The chunks' models differ: {format_names(first_names)}, but "
            f"{format_names(second_names)}. Give each the same columns."
        )
