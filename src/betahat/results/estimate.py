"""Result types for estimated quantities, hypothesis tests and predictions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from betahat.data.columns import Array, Floats
from betahat.data.key_conversion import normalize_key_value
from betahat.data.libraries import Library
from betahat.data.output import deduplicate_names
from betahat.errors import InputError, UnavailableAttributeError, UnknownKeyError
from betahat.report import render
from betahat.report.cells import escape_control_characters, format_number, format_pvalue
from betahat.results import distributions
from betahat.results.table import Table, TabularResult
from betahat.validation import format_names

_MAX_DISPLAYED_PREDICTIONS = 10


@dataclass(frozen=True, repr=False)
class Estimate(TabularResult):
    """An estimated quantity, with inference based on the t distribution.

    Args:
        name: A description of the quantity.
        estimate: The point estimate.
        se: The standard error of `estimate`.
        df: The degrees of freedom of the t distribution.
    """

    name: str
    estimate: float
    se: float
    df: float

    @property
    def t(self) -> float:
        """The t statistic, `estimate / se`."""
        return float(distributions.divide_silently(self.estimate, self.se))

    @property
    def pvalue(self) -> float:
        """The two-sided p-value for the null hypothesis that the quantity is 0."""
        return float(distributions.compute_t_pvalue(self.t, self.df))

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """Return the lower and upper bounds of the confidence interval.

        Args:
            alpha: The significance level. The confidence level is 1 - `alpha`.
        """
        return distributions.compute_t_interval(self.estimate, self.se, self.df, alpha)

    def _build_table(self) -> Table:
        return Table({"": np.array([self.name]), **_build_numeric_columns(self)})

    def __repr__(self) -> str:
        return (
            f"{escape_control_characters(self.name)}: {format_number(self.estimate)} "
            f"(se {format_number(self.se)}, t {format_number(self.t, digits=4)}, "
            f"p {format_pvalue(self.pvalue)})"
        )


class Estimates(TabularResult, Mapping[Any, Estimate]):
    """A mapping from each categorical level or grid value to its Estimate, displayed as a table.

    A key is a scalar if there is one key name, and otherwise a tuple. The array properties are in
    the order of the keys.

    Args:
        name: A description of the estimated quantity. It is also an attribute.
        key_names: The names of the variables that form a key. It is also an attribute, as a tuple.
        entries: The Estimate for each tuple of values of those variables.
        library: The data frame library of `to_frame`, or None for a dict of arrays.
    """

    def __init__(
        self,
        name: str,
        key_names: Sequence[str],
        entries: Mapping[tuple[Any, ...], Estimate],
        library: Library | None = None,
    ) -> None:
        self.name = name
        self.key_names = tuple(key_names)
        self._keys = list(entries)
        self._entries = {normalize_key_value(key): entry for key, entry in entries.items()}
        self._library = library

    def __getitem__(self, key: Any) -> Estimate:
        key_tuple = key if len(self.key_names) > 1 else (key,)
        try:
            return self._entries[normalize_key_value(key_tuple)]
        except KeyError, TypeError:
            raise UnknownKeyError(
                f"There is no estimate for {key!r}. The keys are {format_names(self)}."
            ) from None

    def __iter__(self) -> Iterator[Any]:
        return (key if len(key) > 1 else key[0] for key in self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    @property
    def estimate(self) -> Floats:
        """The point estimates."""
        return np.array([entry.estimate for entry in self.values()])

    @property
    def se(self) -> Floats:
        """The standard errors of the estimates."""
        return np.array([entry.se for entry in self.values()])

    @property
    def t(self) -> Floats:
        """The t statistics, `estimate / se`."""
        return np.array([entry.t for entry in self.values()])

    @property
    def pvalue(self) -> Floats:
        """The two-sided p-values for the null hypotheses that each quantity is 0."""
        return np.array([entry.pvalue for entry in self.values()])

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """Return the confidence intervals, as an array of shape (len(self), 2).

        Args:
            alpha: The significance level. The confidence level is 1 - `alpha`.
        """
        return np.array([entry.conf_int(alpha) for entry in self.values()])

    def to_frame(self) -> Any:
        """Return one row per key: a data frame of the input's library, or a dict for arrays."""
        return self._build_table().to_frame()

    def to_markdown(self) -> str:
        """Return a Markdown pipe table."""
        return self._build_table().to_markdown()

    def to_html(self) -> str:
        """Return an HTML `<table>`."""
        return self._build_table().to_html()

    def to_latex(self) -> str:
        """Return a LaTeX `tabular` environment that requires no package."""
        return self._build_table().to_latex()

    def _build_table(self) -> Table:
        key_arrays = [np.array(values) for values in zip(*self._keys, strict=True)]
        key_columns = zip(self.key_names, key_arrays, strict=True)
        columns = deduplicate_names([*key_columns, *_build_numeric_columns(self).items()])
        return Table(columns, self._library, notes=[escape_control_characters(self.name)])


def _build_numeric_columns(result: Estimate | Estimates) -> dict[str, Array]:
    """Return the numeric columns of a table of estimates, by name."""
    lower_bounds, upper_bounds = result.conf_int().T
    columns = {
        "estimate": result.estimate,
        "se": result.se,
        "t": result.t,
        "pvalue": result.pvalue,
        "lower 95%": lower_bounds,
        "upper 95%": upper_bounds,
    }
    return {name: np.atleast_1d(values) for name, values in columns.items()}


@dataclass(frozen=True, repr=False)
class Test:
    """The result of a t, z, F or chi-squared test.

    A t test of a linear restriction also has `estimate`, `se` and `conf_int()`.

    Args:
        hypothesis: The null hypothesis, as text.
        statistic: The value of the test statistic.
        pvalue: The p-value of `statistic` for `alternative`.
        df: The degrees of freedom: a (numerator, denominator) pair for F, and infinity for z.
        alternative: The alternative hypothesis: "two-sided", "greater" or "less".
        _difference: The left side minus the right side, for a t test of a linear restriction.
        _is_chi_squared: Whether a scalar `df` refers to the chi-squared distribution instead of t.
    """

    __test__: ClassVar[bool] = False  # prevents pytest from collecting the class

    hypothesis: str
    statistic: float
    pvalue: float
    df: float | tuple[float, float]
    alternative: str = "two-sided"
    _difference: Estimate | None = None
    _is_chi_squared: bool = False

    def critical(self, alpha: float = 0.05) -> float:
        """Return the critical value of `statistic`.

        The null hypothesis is rejected if `statistic` is above this value, or below it for
        `alternative="less"`. For a two-sided t or z test, compare the absolute value.

        Args:
            alpha: The significance level.
        """
        if self._is_chi_squared and not isinstance(self.df, tuple):
            distributions.check_alpha(alpha)
            return distributions.compute_chi_squared_critical_value(alpha, self.df)
        return float(distributions.compute_critical_value(alpha, self.df, self.alternative))

    @property
    def estimate(self) -> float:
        """The estimate of the restriction's left side minus its right side."""
        return self._get_difference().estimate

    @property
    def se(self) -> float:
        """The standard error of `estimate`."""
        return self._get_difference().se

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """Return the lower and upper bounds of the two-sided confidence interval of `estimate`.

        Args:
            alpha: The significance level. The confidence level is 1 - `alpha`.

        Raises:
            InputError: This is not a t test of one linear restriction.
        """
        return self._get_difference().conf_int(alpha)

    def _get_difference(self) -> Estimate:
        if self._difference is None:
            raise UnavailableAttributeError(
                "estimate, se and conf_int are defined only for a t test of one linear "
                f"restriction, not for the {self._statistic_label} test of {self.hypothesis!r}."
            )
        return self._difference

    @property
    def _statistic_label(self) -> str:
        """The label of the statistic in `repr`, such as "t(26)". Subclasses may override it."""
        if isinstance(self.df, tuple):
            return "F({}, {})".format(*self.df)
        if self._is_chi_squared:
            return f"chi²({self.df})"
        return "z" if self.df == math.inf else f"t({self.df})"

    def __repr__(self) -> str:
        title = escape_control_characters(self.hypothesis)
        if self.alternative != "two-sided":
            title += f" (alternative: {self.alternative})"
        return (
            f"{title}: {self._statistic_label} = {format_number(self.statistic, digits=5)}, "
            f"p = {format_pvalue(self.pvalue)}"
        ).replace("p = <", "p < ")

    def _repr_html_(self) -> str:
        return render.render_html(render.TextGrid(notes=[repr(self)]))


def build_chi_squared_test(hypothesis: str, statistic: float, df: int) -> Test:
    """Return the upper-tail test of a chi-squared `statistic` with `df` degrees of freedom."""
    return Test(
        hypothesis=hypothesis,
        statistic=float(statistic),
        pvalue=distributions.compute_chi_squared_pvalue(statistic, df),
        df=df,
        _is_chi_squared=True,
    )


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(TabularResult):
    """Predictions for n rows, with confidence intervals and prediction intervals.

    Args:
        mean: The predicted mean response, of shape (n,).
        se_mean: The standard errors of `mean`, of shape (n,).
        conf_int: The confidence intervals of the mean response, of shape (n, 2).
        _observation: The pair (`se_obs`, `pred_int`), or None if the fit is weighted and the new
            rows have no weights.
    """

    mean: Floats
    se_mean: Floats
    conf_int: Floats
    _observation: tuple[Floats, Floats] | None

    @property
    def se_obs(self) -> Floats:
        """The standard errors of a new observation minus `mean`, of shape (n,)."""
        se_obs, _ = self._get_observation_uncertainty()
        return se_obs

    @property
    def pred_int(self) -> Floats:
        """The prediction intervals of a new observation, of shape (n, 2)."""
        _, pred_int = self._get_observation_uncertainty()
        return pred_int

    def _get_observation_uncertainty(self) -> tuple[Floats, Floats]:
        if self._observation is None:
            raise InputError(
                "The fit is weighted, so se_obs and pred_int depend on the weights of the new "
                "observations. Call prediction(new, weights=...)."
            )
        return self._observation

    def _build_table(self) -> Table:
        columns = {"mean": self.mean, "se_mean": self.se_mean}
        columns["mean_lower"], columns["mean_upper"] = self.conf_int.T
        if self._observation is not None:
            columns["obs_lower"], columns["obs_upper"] = self.pred_int.T
        row_count = len(self.mean)
        is_truncated = row_count > _MAX_DISPLAYED_PREDICTIONS
        return Table(
            {name: values[:_MAX_DISPLAYED_PREDICTIONS] for name, values in columns.items()},
            notes=[f"... {row_count:,} rows in all"] if is_truncated else [],
        )
