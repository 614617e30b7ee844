"""The notes beneath a summary."""

import math
from contextlib import suppress
from itertools import compress

import numpy as np

from betahat.errors import InputError
from betahat.report.cells import escape_control_characters, format_number
from betahat.results.base_fit import BaseFit, get_state
from betahat.results.collinearity import HIGH_VIF, compute_vifs
from betahat.results.state import LeastSquaresState
from betahat.validation import format_names


def build_notes(fit: BaseFit) -> list[str]:
    state = get_state(fit)
    spec = state.spec
    solution = state.solution
    notes = [*_describe_covariance(fit), *_explain_undefined_statistics(fit)]
    with suppress(InputError):  # the fit has no rows, or has invalid times that it did not need
        notes += filter(None, [state.format_time_note()])
    if isinstance(state, LeastSquaresState):
        vifs = np.nan_to_num(compute_vifs(spec, solution))
        if names := format_names(compress(fit.names, vifs > HIGH_VIF), max_count=6):
            notes.append(
                f"Nearly collinear: {names} (VIF up to {format_number(vifs.max(), 3)}), so their "
                "separate effects are poorly determined."
            )
    if references := spec.schema.get_reference_levels() if spec.schema else {}:
        levels = ", ".join(
            f"{escape_control_characters(name)} = {level!r}" for name, level in references.items()
        )
        notes.append(f"Reference {'levels' if len(references) > 1 else 'level'}: {levels}.")
    if effects := solution.fixed_effects:
        notes.append(f"Absorbed: {effects.key_name}, with {effects.level_count:,} levels.")
    if fit.singleton_count:
        notes.append(
            f"Singletons: {fit.singleton_count:,}. The absorbed effects fit these rows exactly, so "
            "they do not affect the standard errors."
        )
    if fit.aliased:
        reason = "or too rare" if _is_mean_of_periods(fit) else "as combinations of earlier terms"
        notes.append(f"Aliased, {reason}: {format_names(fit.aliased)}.")
    if not solution.factor.spans_constant:
        notes.append(
            "With no constant, R² is uncentered: it is not comparable with that of a model that "
            "has one."
        )
    if fit.df_resid == 0:
        notes.append("There are as many terms as rows, so the standard errors are undefined.")
    elif math.isnan(fit.rsquared):
        notes.append("The response does not vary, so R² and F are undefined.")
    elif fit.sigma == 0:
        notes.append("The fit is perfect: the residuals are 0 to within rounding.")
    return notes


def _is_mean_of_periods(fit: BaseFit) -> bool:
    """Return whether `fit` is Fama-MacBeth, whose terms have their own degrees of freedom."""
    robust = get_state(fit).solution.robust
    return robust is not None and robust.df_by_term is not None


def _describe_covariance(fit: BaseFit) -> list[str]:
    """Return the notes that name a robust covariance, its degrees of freedom and any repair."""
    solution = get_state(fit).solution
    if (robust := solution.robust) is None:
        return []
    counts = " and ".join(f"{count:,}" for count in robust.cluster_counts)
    counts = f" ({counts} clusters)" if counts else ""
    # In Fama-MacBeth, a level that some periods lack has fewer degrees of freedom.
    min_df = solution.get_combination_df(~np.isnan(fit.params[None]))
    df = f"{min_df:,} to {robust.df:,}" if min_df < robust.df else f"{robust.df:,}"
    notes = [f"Covariance: {fit.cov}{counts}. t and the Wald F use it, on {df} df."]
    if robust.is_clipped:
        notes.append("The covariance was indefinite, so its negative eigenvalues were set to 0.")
    return notes


def _explain_undefined_statistics(fit: BaseFit) -> list[str]:
    """Return the reasons for NaN standard errors and for a NaN F.

    Aliased terms, `df_resid == 0` and a constant response have their own notes.
    """
    if fit.df_resid == 0:
        return []
    notes = []
    is_undefined = np.isnan(fit.bse) & ~np.isnan(fit.params)
    if names := format_names(compress(fit.names, is_undefined), max_count=6):
        notes.append(f"The standard error is NaN for {names}: {_explain_standard_error(fit)}.")
    if math.isnan(fit.fvalue) and not math.isnan(fit.rsquared):
        notes.append(f"F is NaN: {_explain_fvalue(fit)}.")
    return notes


def _explain_standard_error(fit: BaseFit) -> str:
    robust = get_state(fit).solution.robust
    if robust and robust.is_clipped:
        return "the two-way clustered variance was not positive before the repair"
    if _is_mean_of_periods(fit):
        unit = "clusters" if robust and robust.cluster_counts else "periods"
        return f"the coefficient does not vary between {unit}"
    if robust and robust.cluster_counts:
        return "the scores sum to 0 in every cluster, as with dummies for the clusters"
    return "the residuals that determine it are all 0, as with a dummy for a single row"


def _explain_fvalue(fit: BaseFit) -> str:
    solution = get_state(fit).solution
    robust = solution.robust
    slope_count = solution.df_slopes
    if slope_count == 0:
        return "the model has no slopes to test"
    if robust is None or solution.factor.tss == 0:
        return "the response does not vary within the absorbed levels"
    if slope_count > robust.df and (robust.cluster_counts or _is_mean_of_periods(fit)):
        unit = "clusters" if robust.cluster_counts else "periods"
        return (
            f"a joint test of {slope_count:,} slopes needs at least {slope_count + 1:,} {unit}, "
            f"and there are {robust.df + 1:,}"
        )
    if robust.is_clipped:
        return "a combination of the slopes had no positive variance before the repair"
    return "the covariance of the slopes is singular"
