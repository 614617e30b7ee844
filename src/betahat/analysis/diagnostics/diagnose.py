"""Run every diagnostic that applies to a fit, and interpret each result."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from betahat.analysis.diagnostics.autocorrelation import breusch_godfrey, durbin_h, durbin_watson
from betahat.analysis.diagnostics.auxiliary import get_diagnostic_fit
from betahat.analysis.diagnostics.influence import condition_number, influence, vif
from betahat.analysis.diagnostics.specification import breusch_pagan, jarque_bera, reset, white
from betahat.data.columns import Floats
from betahat.errors import InputError
from betahat.results.base_fit import get_state
from betahat.results.collinearity import HIGH_VIF
from betahat.results.distributions import check_alpha
from betahat.results.estimate import Test
from betahat.results.fit import Fit
from betahat.results.table import Table
from betahat.validation import format_names, format_row

_AUTOCORRELATION = "autocorrelation"
_HETEROSKEDASTICITY = "heteroskedasticity"
_NONLINEARITY = "nonlinearity"
_NON_NORMALITY = "non-normal errors"
# The function of each test, and the violated assumption that it detects.
_TESTS: dict[str, tuple[Callable[[Fit], Test], str]] = {
    "Durbin-Watson": (partial(durbin_watson, alternative="two-sided"), _AUTOCORRELATION),
    "Durbin's h": (durbin_h, _AUTOCORRELATION),
    "Breusch-Godfrey": (breusch_godfrey, _AUTOCORRELATION),
    "Breusch-Pagan": (breusch_pagan, _HETEROSKEDASTICITY),
    "White": (white, _HETEROSKEDASTICITY),
    "RESET": (reset, _NONLINEARITY),
    "Jarque-Bera": (jarque_bera, _NON_NORMALITY),
}
_REMEDIES = {
    _AUTOCORRELATION: "use cov=bh.NeweyWest(), or model it",
    _HETEROSKEDASTICITY: "use cov='HC3'",
    _NONLINEARITY: "try logs, squares or interactions",
    _NON_NORMALITY: "prediction intervals are unreliable",
}
_ROBUST_COVARIANCE_NOTE = "the fit's covariance is robust to it"
_MAX_WHITE_REGRESSORS = 20
_HIGH_CONDITION_NUMBER = 30


class _ReportRow(NamedTuple):
    """One row of the table. The field names are its column names."""

    test: str
    statistic: float
    pvalue: float
    reading: str


def diagnose(fit: Fit, alpha: float = 0.05) -> Table:
    """Run the applicable residual tests, and report collinearity and the most influential row.

    The Durbin-Watson test is two-sided. White's test is skipped above 20 regressors. The
    autocorrelation tests are skipped with clusters or absorbed effects, which indicate panel data.

    Args:
        fit: A fit whose rows are in memory.
        alpha: The significance level at which each test is interpreted.

    Returns:
        A Table with the columns "test", "statistic", "pvalue" and "reading" (the interpretation).
    """
    check_alpha(alpha)
    get_diagnostic_fit(fit, "diagnose")  # raises if no diagnostic applies
    state = get_state(fit)
    # This raises if the fit has no rows. The residual tests would suppress that exception.
    cooks_distances = influence(fit).cooks_distance
    rows = _run_residual_tests(fit, alpha)
    notes = []
    time_index = state.get_in_memory_rows().data.time_index
    has_autocorrelation_test = any(_TESTS[row.test][1] == _AUTOCORRELATION for row in rows)
    if has_autocorrelation_test and not (time_index and time_index.time):
        notes.append("The autocorrelation tests assume that the rows are in time order.")
    rows += _report_collinearity(fit)
    rows += _report_influence(cooks_distances)
    arrays = map(np.array, zip(*rows, strict=True))
    columns = dict(zip(_ReportRow._fields, arrays, strict=True))
    return Table(columns, state.spec.library, ("reading",), notes)


def _run_residual_tests(fit: Fit, alpha: float) -> list[_ReportRow]:
    """Return a row for each test in `_TESTS` that applies to `fit` and has a p-value."""
    state = get_state(fit)
    robust = state.solution.robust
    is_panel = state.solution.fixed_effects or state.get_rows().cluster_key_names
    remedies = dict(_REMEDIES)
    if robust:
        remedies[_HETEROSKEDASTICITY] = _ROBUST_COVARIANCE_NOTE
    if robust and robust.estimator.is_serial:
        remedies[_AUTOCORRELATION] = _ROBUST_COVARIANCE_NOTE
    rows = []
    for test_name, (run_test, violation) in _TESTS.items():
        if is_panel and violation == _AUTOCORRELATION:
            continue
        if run_test is white and state.solution.df_slopes > _MAX_WHITE_REGRESSORS:
            continue
        try:
            test = run_test(fit)
        except InputError:  # the test does not apply to this fit
            continue
        if math.isnan(test.pvalue):
            continue
        if test.pvalue < alpha:
            reading = f"Evidence of {violation}: {remedies[violation]}"
        else:
            reading = f"No evidence of {violation}"
        rows.append(_ReportRow(test_name, test.statistic, test.pvalue, reading))
    return rows


def _report_collinearity(fit: Fit) -> list[_ReportRow]:
    """Return the rows for the largest VIF, if any is defined, and the condition number."""
    rows = []
    if not np.isnan(vifs := vif(fit)).all():
        max_vif = np.nanmax(vifs)
        if max_vif > HIGH_VIF:
            reading = f"{fit.names[np.nanargmax(vifs)]} is nearly collinear with the others"
        else:
            reading = "No strong collinearity"
        rows.append(_ReportRow("Largest VIF", max_vif, math.nan, reading))
    condition = condition_number(fit)
    if fit.aliased:
        reading = f"Aliased: {format_names(fit.aliased)}"
    elif condition > _HIGH_CONDITION_NUMBER:
        reading = "Large: columns have large offsets or are collinear"
    else:
        reading = "Small"
    rows.append(_ReportRow("Condition number", condition, math.nan, reading))
    return rows


def _report_influence(cooks_distances: Floats) -> list[_ReportRow]:
    """Return the row for the largest Cook's distance, if any is defined."""
    if np.isnan(cooks_distances).all():  # Cook's distance divides by the rank, which may be 0
        return []
    row_index = int(np.nanargmax(cooks_distances))
    distance = cooks_distances[row_index]
    reading = f"Influential: {format_row(row_index)}" if distance > 1 else "No influential row"
    return [_ReportRow("Largest Cook's distance", distance, math.nan, reading)]
