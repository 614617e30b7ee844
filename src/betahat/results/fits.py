"""The results of many regressions, as arrays with one or two leading axes."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from betahat.data.columns import Array, Floats, Integers
from betahat.data.design import ModelSpec
from betahat.data.keys import Key
from betahat.data.output import as_numpy, build_result_table, deduplicate_names
from betahat.engine.batch.execution import BatchSolution
from betahat.engine.batch.outputs import OutputSelection
from betahat.engine.batch.records import FitRecords, Status
from betahat.errors import InputError, InputTypeError
from betahat.results.batch_hypotheses import BatchTest, compute_batch_covariances, run_batch_test
from betahat.results.immutable import Immutable, make_read_only
from betahat.results.statistics import FitStatistics
from betahat.results.table import Table, TabularResult

_PREVIEW_FIT_COUNT = 5  # at each end
_PREVIEW_TERM_COUNT = 12


class FitsState(NamedTuple):
    """The internal interface of `Fits`, as `betahat.results.state` is for a single fit."""

    spec: ModelSpec
    records: FitRecords  # of the first pass, which can be narrow
    batch: BatchSolution | None  # None after unpickling
    # Each of these has one row for each group or window.
    group_keys: Sequence[Key] = ()
    time_key: Key | None = None
    pandas_index: Any = None

    def get_batch(self) -> BatchSolution:
        if self.batch is None:
            raise InputError("These Fits were pickled, which omits their rows. Fit again.")
        return self.batch


class Fits(FitStatistics[Floats, Array], Immutable, TabularResult):
    """Many regressions of one model. Each statistic of a Fit is an array with leading axes.

    A fit with too few rows or with extreme weights is NaN throughout. Pickling omits the rows.
    """

    _state: FitsState

    def __init__(self, state: FitsState) -> None:
        self.__dict__["_state"] = state

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_state": self._state._replace(batch=None)}

    @abstractmethod
    def _build_key_columns(self, fit_indices: Integers) -> list[tuple[str, Any]]:
        """Return the columns that identify some fits. Indices are into the flattened axes."""

    def _select_pandas_index(self, fit_indices: Integers) -> Any:
        """Return the pandas index of some fits, or None if they have none."""
        return None

    @property
    def _array(self) -> Array:
        return self._state.records.array

    @cached_property
    def _full_records(self) -> FitRecords:
        """The records with every statistic. This takes a pass if `outputs` named none."""
        records = self._state.records
        if records.is_narrow:
            return self._state.get_batch().compute_full_records(records.estimator)
        return records

    def _get_records_with_df(self) -> FitRecords:
        return self._state.records if self._state.records.has_df else self._full_records

    def __len__(self) -> int:
        return len(self._array)

    @property
    def names(self) -> list[str]:
        """The names of the terms, along the last axis of `params`."""
        return list(self._state.spec.names)

    @property
    def cov(self) -> str:
        """The covariance in use, such as "classical" or "HC1"."""
        estimator = self._state.records.estimator
        return estimator.label if estimator else "classical"

    @property
    def params(self) -> Floats:
        return make_read_only(self._state.records.params)

    @property
    def bse(self) -> Floats:
        return make_read_only(self._full_records.bse)

    @property
    def nobs(self) -> Array:
        """The number of valid rows."""
        return make_read_only(self._array["nobs"])

    @property
    def singleton_count(self) -> Array:
        """The number of rows that the absorbed effects fit exactly. They count in `nobs`."""
        effects = self._state.records.fixed_effects
        return effects.count_singletons() if effects else np.broadcast_to(0, self._array.shape)

    @property
    def rank(self) -> Array:
        """The number of terms that are not aliased, or 0 with too few rows."""
        return self._state.records.rank

    @cached_property
    def status(self) -> Array:
        """The `Status` code of each fit."""
        return make_read_only(self._state.records.compute_status())

    @property
    def df_model(self) -> Array:
        return self._state.records.df_model

    @property
    def df_resid(self) -> Array:
        records = self._get_records_with_df()
        return make_read_only(records.df_resid) if records.has_decay else records.df_resid

    @property
    def rsquared(self) -> Floats:
        return make_read_only(self._full_records.array["rsquared"])

    @property
    def sigma(self) -> Floats:
        if self._state.records.has_decay:
            return make_read_only(self._full_records.array["sigma"])
        return super().sigma

    @property
    def _df_fvalue(self) -> Array:
        return self._get_records_with_df().df_test

    @property
    def _df_by_term(self) -> Array:
        return self._get_records_with_df().df_test[..., None]

    @property
    def _df_slopes(self) -> Array:
        return self.df_model - self._state.records.absorbed_df

    @property
    def _wald_fvalue(self) -> Floats | None:
        names = filter(self._full_records.has_field, ("wald_fvalue", "fvalue"))
        return next((self._full_records.array[name] for name in names), None)

    @property
    def _residual_norm(self) -> Floats:
        return self._full_records.array["residual_norm"]

    @property
    def _total_norm(self) -> Floats:
        return self._full_records.array["total_norm"]

    @property
    def _within_norm(self) -> Floats:
        norm = self._full_records.demeaned_total_norm
        return self._total_norm if norm is None else norm

    def cov_params(self) -> Floats:
        """Return the covariance matrices of the coefficients, with the shape (..., k, k).

        The row and column of an aliased term are NaN. Each call runs the fits again.
        """
        state = self._state
        return compute_batch_covariances(state.spec, state.get_batch(), self._get_records_with_df)

    def test(self, hypothesis: str | Sequence[str], alternative: str = "two-sided") -> BatchTest:
        """Test linear restrictions in each fit: by t for one restriction, and by F for several.

        A test is NaN if it involves an aliased term, or if its covariance is singular. Each call
        runs the fits again.

        Args:
            hypothesis: Restrictions such as "a = 0.1" or "a = 0, b = c", or a list of them.
            alternative: "two-sided" or, for one restriction, "greater" or "less": that the left
                side is greater or less than the right.
        """
        return run_batch_test(
            self._state.spec,
            self._state.get_batch(),
            self.params,
            self._get_records_with_df,
            hypothesis=hypothesis,
            alternative=alternative,
        )

    def tidy(self, alpha: float = 0.05) -> Any:
        """Return a long table: a row for each term of each fit, with the fit's keys.

        Args:
            alpha: The significance level of the confidence intervals.
        """
        fit_count = self._array.size
        columns = self._build_key_columns(np.repeat(np.arange(fit_count), len(self.names)))
        columns.append(("term", np.tile(np.array(self.names, object), fit_count)))
        columns += self._build_coefficient_columns(alpha).items()
        return build_result_table(columns, self._state.spec.library)

    def to_frame(self) -> Any:
        """Return a wide table with a row for each fit: its keys, each coefficient, each
        `<term>_se`, `sigma`, `rsquared`, `nobs` and `status`.
        """
        fit_indices = np.arange(self._array.size)
        values = [(name, self.params[..., j]) for j, name in enumerate(self.names)]
        values += [(f"{name}_se", self.bse[..., j]) for j, name in enumerate(self.names)]
        values += [(name, getattr(self, name)) for name in ("sigma", "rsquared", "nobs", "status")]
        index = self._select_pandas_index(fit_indices)
        index_names = () if index is None else index.names
        key_columns = self._build_key_columns(fit_indices)
        columns = [(name, key) for name, key in key_columns if name not in index_names]
        columns += [(name, array.flatten()) for name, array in values]
        return build_result_table(columns, self._state.spec.library, index)

    def _build_table(self) -> Table:
        """Return a preview of the first and last fits."""
        fit_count = self._array.size
        head = range(min(_PREVIEW_FIT_COUNT, fit_count))
        tail = range(max(0, fit_count - _PREVIEW_FIT_COUNT), fit_count)
        fit_indices = np.unique([*head, *tail]).astype(int)
        selection = np.unravel_index(fit_indices, self._array.shape)
        columns = [(name, as_numpy(key)) for name, key in self._build_key_columns(fit_indices)]
        columns += zip(self.names[:_PREVIEW_TERM_COUNT], self.params[selection].T, strict=False)
        if not self._state.records.is_narrow:
            columns.append(("rsquared", self.rsquared[selection]))
        columns.append(("nobs", self.nobs[selection]))
        return Table(deduplicate_names(columns), notes=[repr(self).strip("<>")])

    def __repr__(self) -> str:
        counts = np.bincount(self.status.ravel(), minlength=len(Status))
        text = ", ".join(f"{counts[status]:,} {status.name}" for status in Status if counts[status])
        return f"<Fits on {len(self.names)} terms, shape {self._array.shape}: {text or 'none'}>"


def cache_row_outputs[F: Fits](fits: F, outputs: OutputSelection) -> F:
    """Read the selected attributes that have a value for each row, so that `fits` stores them."""
    for name in outputs.row_names:
        getattr(fits, name)
    return fits


def get_test_df(fits: Fits) -> Floats:
    """Return the degrees of freedom of each fit's t statistics."""
    return fits._get_records_with_df().df_test


def get_fits_state(fits: object) -> FitsState:
    """Return the internal interface of `fits`. Raise InputTypeError if it is not a batch."""
    if not isinstance(fits, Fits):
        raise InputTypeError(
            f"Expected the result of rolling, expanding or ols_by, not {type(fits).__name__}."
        )
    return fits._state
