"""What every result with one coefficient vector offers: inference, tests and predictions."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from betahat.cov import Cov, check_cov
from betahat.data.columns import Array, ColumnBlock, Floats, as_floats
from betahat.data.design import Design
from betahat.data.output import build_result_table
from betahat.data.prediction_design import encode_absorbed_key
from betahat.engine.prediction import predict_rows
from betahat.errors import InputError, InputTypeError
from betahat.report.cells import format_number
from betahat.report.document import Document
from betahat.results import hypotheses
from betahat.results.distributions import compute_t_interval
from betahat.results.estimate import Estimate, Prediction, Test
from betahat.results.immutable import Immutable, make_read_only
from betahat.results.restrictions import find_term_index
from betahat.results.state import FitState, LeastSquaresState
from betahat.results.statistics import FitStatistics
from betahat.validation import format_row


class BaseFit(FitStatistics[float, int], Immutable):
    """The base class of `Fit` and `FamaMacBethFit`. It needs no residuals."""

    _state: FitState

    def __init__(self, state: FitState) -> None:
        self.__dict__["_state"] = state

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._state,)

    # Coefficients

    @property
    def names(self) -> list[str]:
        """The names of the terms, in the order of `params`."""
        return list(self._state.spec.names)

    @property
    def params(self) -> Floats:
        return make_read_only(self._state.solution.factor.params)

    @property
    def bse(self) -> Floats:
        solution = self._state.solution
        if solution.robust and solution.robust.bse is not None:
            return solution.robust.bse.copy()
        return solution.factor.se_factors * solution.scaled_sigma

    @property
    def aliased(self) -> list[str]:
        """The terms that are linear combinations of earlier ones. Their coefficients are NaN."""
        return [name for name, b in zip(self.names, self.params, strict=True) if math.isnan(b)]

    @property
    def cov(self) -> str:
        """The covariance in use, such as "classical", "HC1" or "Newey-West(4)"."""
        robust = self._state.solution.robust
        return robust.estimator.label if robust else "classical"

    def with_cov(self, cov: Cov) -> Self:
        """Return this fit with other standard errors. It reads the rows again, without refitting.

        Args:
            cov: The covariance, as in `ols`.
        """
        check_cov(cov)
        rows = self._state.get_rows().with_cluster_keys(cov)
        return type(self)(self._state.with_covariance(cov, rows))

    def cov_params(self) -> Floats:
        """Return the covariance matrix of the coefficients, with NaN for aliased terms."""
        correlation = hypotheses.compute_correlation(self._state.spec, self._state.solution)
        with np.errstate(over="ignore"):
            return correlation * np.outer(self.bse, self.bse)

    def __getitem__(self, term: str) -> Estimate:
        if not isinstance(term, str):
            raise InputTypeError(f"Index a Fit by a term's name, as in fit[{self.names[0]!r}].")
        index = find_term_index(term, self._state.spec.names)
        df = np.broadcast_to(self._df_by_term, len(self.names))[index].item()
        return Estimate(self.names[index], float(self.params[index]), float(self.bse[index]), df)

    def __iter__(self) -> Iterator[str]:
        return iter(self._state.spec.names)

    @property
    def _df_by_term(self) -> Any:
        return self._state.solution.df_by_term

    @property
    def _df_fvalue(self) -> int:
        return self._state.solution.df_test

    @property
    def _df_slopes(self) -> int:
        return self._state.solution.df_slopes

    @property
    def _wald_fvalue(self) -> float | None:
        robust = self._state.solution.robust
        return robust.fvalue if robust else None

    # Sample

    @property
    @abstractmethod
    def nobs(self) -> int:
        """The number of rows used."""

    @property
    @abstractmethod
    def ndropped(self) -> int:
        """The number of rows dropped, for a missing value or a weight of 0."""

    @property
    def singleton_count(self) -> int:
        """The number of rows that the absorbed effects fit exactly. They count in `nobs`."""
        effects = self._state.solution.fixed_effects
        return len(effects.singleton_rows) if effects else 0

    @property
    def rank(self) -> int:
        """The number of terms that are not aliased, plus any absorbed levels."""
        return self._state.solution.factor.rank

    @property
    def df_model(self) -> int:
        return self._state.solution.df_model

    @property
    def df_resid(self) -> int:
        return self._state.solution.df_resid

    @property
    def method(self) -> str:
        """The solver that ran: "cholesky", "double-double" or "qr"."""
        return self._state.solution.method

    # Likelihood

    @property
    def llf(self) -> float:
        """The Gaussian log-likelihood, or NaN if the estimator maximizes none."""
        return math.nan

    @property
    def aic(self) -> float:
        """Akaike's information criterion, with `rank` parameters."""
        return 2 * self.rank - 2 * self.llf

    @property
    def bic(self) -> float:
        """The Bayesian (Schwarz) information criterion, with `rank` parameters."""
        return math.log(self.nobs) * self.rank - 2 * self.llf

    # Tests and predictions

    def test(self, hypothesis: str | Sequence[str], alternative: str = "two-sided") -> Test:
        """Test linear restrictions under `cov`: by t for one restriction, and by F for several.

        Args:
            hypothesis: Restrictions such as "a = 0.1" or "a = 0, b = c", or a list of them.
            alternative: "two-sided" or, for one restriction, "greater" or "less": that the left
                side is greater or less than the right.
        """
        state = self._state
        return hypotheses.run_hypothesis_test(state.spec, state.solution, hypothesis, alternative)

    def predict(self, new: Any, absorb: Any = None) -> Floats:
        """Return Xb for new rows, with NaN where a value is missing or the row is not estimable.

        Args:
            new: The rows, as a table, an array or a dict. Columns are matched by name if both the
                fit and `new` have names, and otherwise by position.
            absorb: The rows' absorbed key, if `new` has no column of the name that it had.
        """
        return self._predict_means(self._state.build_prediction_design(new), new, absorb)[0]

    def prediction(
        self, new: Any, alpha: float = 0.05, weights: Any = None, absorb: Any = None
    ) -> Prediction:
        """Return predictions with confidence intervals and prediction intervals.

        Args:
            new: The rows, as in `predict`.
            alpha: The significance level: 0.05 gives 95% intervals.
            weights: The new rows' weights, as a number, a column or its name. The prediction
                interval of a weighted fit needs them.
            absorb: The rows' absorbed key, as in `predict`.
        """
        state = self._state
        design = state.build_prediction_design(new, weights)
        mean, demeaned, codes = self._predict_means(design._replace(weights=None), new, absorb)
        se_mean = state.compute_prediction_errors(demeaned, codes)
        se_mean[np.isnan(mean)] = np.nan
        return build_prediction(
            self,
            mean,
            se_mean,
            weights=design.weights,
            alpha=alpha,
            error_std_ratio=state.error_std_ratio,
            df=state.compute_prediction_df(design),
        )

    def _predict_means(
        self, design: Design, new: Any, absorb: Any
    ) -> tuple[Floats, Design, Array | None]:
        """Return the predictions and, with fixed effects, the demeaned design and its codes."""
        solution = self._state.solution
        if (effects := solution.fixed_effects) is None:
            return predict_rows(solution, design), design, None
        codes = effects.find_codes([encode_absorbed_key(design, new, absorb)], allow_unknown=False)
        demeaned = effects.demean(design, codes)
        return predict_rows(solution, demeaned) + effects.get_response_means(codes), demeaned, codes

    # Output

    def tidy(self, alpha: float = 0.05) -> Any:
        """Return a row for each term, in the input's data frame library, or as a dict for arrays.

        Args:
            alpha: The significance level of the confidence intervals.
        """
        columns = {"term": np.array(self.names), **self._build_coefficient_columns(alpha)}
        return build_result_table(columns.items(), self._state.spec.library)

    @abstractmethod
    def summary(self, alpha: float = 0.05) -> Document:
        """Return the full report as text, which a notebook displays as HTML.

        Args:
            alpha: The significance level of the confidence intervals.
        """

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} of {self._state.spec.response!r} on {len(self.names)} terms: "
            f"{self.nobs:,} rows, R² {format_number(self.rsquared, 4)}>"
        )

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def get_state(fit: object) -> FitState:
    """Return the internal interface of `fit`. Raise InputTypeError if it is not a single fit."""
    if not isinstance(fit, BaseFit):
        raise InputTypeError(
            f"Expected the Fit that ols returns, not {type(fit).__name__}. Fit a model first or, "
            "to select one of many fits, use fits[key]."
        )
    return fit._state


def get_least_squares_state(fit: object) -> LeastSquaresState:
    """As `get_state`, but raise InputError if `fit` has no residuals of its own."""
    state = get_state(fit)
    if not isinstance(state, LeastSquaresState):
        raise InputError(state.no_residuals_message)
    return state


def build_prediction(
    fit: BaseFit,
    mean: Floats,
    se_mean: Floats,
    *,
    weights: ColumnBlock | None,
    alpha: float,
    error_std_ratio: Any,
    df: Any,
) -> Prediction:
    """Add the intervals to predicted means.

    `error_std_ratio` is the standard deviation of a new error of weight 1, divided by `sigma`.
    """
    observation = None
    if weights is not None or not fit._state.spec.is_weighted:
        weight_values = np.ones(1) if weights is None else as_floats(weights)
        if (is_invalid := (weight_values <= 0) | np.isinf(weight_values)).any():
            raise InputError(
                f"The weight of new {format_row(int(is_invalid.argmax()))} must be positive and "
                "finite."
            )
        se_obs = np.hypot(se_mean, error_std_ratio * fit.sigma / np.sqrt(weight_values))
        observation = se_obs, compute_t_interval(mean, se_obs, df, alpha)
    return Prediction(mean, se_mean, compute_t_interval(mean, se_mean, df, alpha), observation)
