"""A regression table with one column for each fit."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from betahat.analysis.term_identity import align_names
from betahat.data.output import deduplicate_names
from betahat.errors import InputError, InputTypeError
from betahat.results.ar1 import AR1Fit
from betahat.results.base_fit import BaseFit, get_state
from betahat.results.restrictions import find_term_index
from betahat.results.table import Table
from betahat.validation import format_names, validate_integer


def table(
    fits: BaseFit | Sequence[BaseFit] | Mapping[Any, BaseFit],
    names: Sequence[str] | None = None,
    keep: Sequence[str] | None = None,
    stars: Sequence[float] | None = (0.1, 0.05, 0.01),
    digits: int = 3,
) -> Table:
    """Build a regression table with one column for each fit.

    Each coefficient is shown above its standard error. The footer gives each fit's response,
    covariance estimator, number of observations and R².

    Args:
        fits: A Fit, a list of Fits, or a dict of Fits by name.
        names: The column headings. The default is the dict's keys, or (1), (2), ...
        keep: The terms to show, in order. "C(g)" selects all of that term's columns.
        stars: The p-values below which a coefficient gets one star, two, and so on. () for none.
        digits: The number of decimal places. Values that would round to 0, and those of 1e10 or
            more, are shown in scientific notation.
    """
    fits_by_name = resolve_named_fits(fits, names)
    digits = min(17, validate_integer(digits, "digits", 0))
    if not all(isinstance(p, numbers.Real) and 0 < float(p) < 1 for p in np.ravel(stars or ())):
        raise InputError(f"stars must be p-values between 0 and 1, or () for none, not {stars!r}.")
    thresholds = sorted(np.ravel(stars or ()), reverse=True)
    fit_list = list(fits_by_name.values())
    terms = select_coefficient_names(fit_list, keep)
    footer = _build_footer(fit_list, digits)
    columns = [("term", [*(text for term in terms for text in (term, "")), *footer])]
    aligned_names = list_aligned_names(fit_list)
    for fit_index, (name, fit) in enumerate(fits_by_name.items()):
        statistics = zip(fit.params, fit.bse, fit.pvalues, strict=True)
        statistics_by_term = dict(zip(aligned_names[fit_index], statistics, strict=True))
        cells = []
        for term in terms:
            cells += _format_coefficient(statistics_by_term.get(term), thresholds, digits)
        cells += [footer_row[fit_index] for footer_row in footer.values()]
        columns.append((name, cells))
    notes = ["Standard errors in parentheses."]
    if thresholds:
        notes.append(", ".join(f"{'*' * count} p < {p:g}" for count, p in enumerate(thresholds, 1)))
    return Table(
        deduplicate_names((name, np.array(cells, object)) for name, cells in columns),
        get_state(fit_list[0]).spec.library,
        notes=notes,
        rule_rows=[1 + 2 * len(terms)],
    )


def resolve_named_fits(
    fits: Any,
    names: Sequence[str] | None,
    format_default_name: Callable[[BaseFit], str] | None = None,
) -> dict[str, BaseFit]:
    """Convert a Fit, or a list or dict of Fits, to a dict with distinct names.

    Without `names` or dict keys, `format_default_name` names each fit. Default names that are
    absent or not distinct are numbered (1), (2), ...
    """
    if isinstance(fits, Mapping):
        if names is None:
            names = list(fits)
        fits = list(fits.values())
    fits = list(fits) if isinstance(fits, Sequence) else [fits]
    for fit in fits:
        get_state(fit)  # raises InputTypeError unless it is a single fit
    if isinstance(names, BaseFit):
        raise InputTypeError("names is a Fit. Pass several fits as one list: [first, second].")
    if names is None:
        names = [format_default_name(fit) for fit in fits] if format_default_name else []
        if len(set(names)) < len(fits):
            suffixes = names or [""] * len(fits)
            names = [f"({i}) {suffix}".strip() for i, suffix in enumerate(suffixes, 1)]
    names = [names] if isinstance(names, str) else list(map(str, names))
    if not fits or not len(fits) == len(names) == len(set(names)):
        raise InputError(
            f"Expected at least one fit and a distinct name for each, but got {len(fits)} fits "
            f"and names=[{format_names(names)}]."
        )
    return dict(zip(names, fits, strict=True))


def list_aligned_names(fits: list[BaseFit]) -> list[list[str]]:
    """Return each fit's `names`, with an interaction spelled as in the first fit that has it."""
    specs = [get_state(fit).spec for fit in fits]
    return [
        [alignment[name] for name in spec.names]
        for spec, alignment in zip(specs, align_names(specs), strict=True)
    ]


def select_coefficient_names(fits: list[BaseFit], keep: Sequence[str] | None) -> list[str]:
    """Return the aligned names of the columns of the terms `keep`, or all the names if None."""
    if keep is None:
        return list(dict.fromkeys(name for names in list_aligned_names(fits) for name in names))
    spellings: dict[str, str] = {}
    columns: dict[str, list[str]] = {}
    specs = [get_state(fit).spec for fit in fits]
    for spec, alignment in zip(specs, align_names(specs), strict=True):
        spellings |= alignment
        names = [alignment[name] for name in spec.names]
        for name in names:
            columns.setdefault(name, []).append(name)
        for term, column_indices in spec.list_terms():
            columns.setdefault(alignment[term], []).extend(names[j] for j in column_indices)
    known_names = list(spellings)
    requested_terms = [keep] if isinstance(keep, str) else keep
    terms = [known_names[find_term_index(term, known_names)] for term in requested_terms]
    return list(dict.fromkeys(name for term in terms for name in columns[spellings[term]]))


def _format_coefficient(
    statistics: tuple[float, float, float] | None, thresholds: list[float], digits: int
) -> list[str]:
    """Return the two cells for an (estimate, se, p-value). None means that the term is absent."""
    if statistics is None:
        return ["", ""]
    estimate, se, pvalue = statistics
    if math.isnan(estimate):
        return ["aliased", ""]
    stars = "*" * sum(pvalue < threshold for threshold in thresholds)
    return [_format_decimal(estimate, digits) + stars, f"({_format_decimal(se, digits)})"]


def _format_decimal(value: float, digits: int) -> str:
    """Return `value` in fixed-point notation, or in scientific notation if it is tiny or huge."""
    if math.isnan(value):
        return "NaN"
    if 0 < abs(value) < 0.5 * 10.0**-digits or abs(value) >= 1e10:
        return f"{value:.{max(1, digits - 1)}e}"
    return f"{value:.{digits}f}"


def _build_footer(fits: list[BaseFit], digits: int) -> dict[str, list[str]]:
    """Map the label of each footer row to its cells, one for each fit."""
    states = [get_state(fit) for fit in fits]
    rows = {"Response": [state.spec.response for state in states]}
    if any(state.estimator_name != "OLS" for state in states):
        rows["Estimator"] = [state.estimator_name for state in states]
    if any(state.solution.fixed_effects for state in states):
        rows["Absorbed"] = [state.spec.absorbed_key_name or "" for state in states]
    rows["Covariance"] = [fit.cov for fit in fits]
    rows["Observations"] = [f"{fit.nobs:,}" for fit in fits]
    rows["R²"] = [
        f"{fit.rsquared:.{digits}f}"
        + ("" if state.solution.factor.spans_constant else " (uncentered)")
        for fit, state in zip(fits, states, strict=True)
    ]
    if "Absorbed" in rows:
        rows["Within R²"] = [
            f"{fit.rsquared_within:.{digits}f}" if state.solution.fixed_effects else ""
            for fit, state in zip(fits, states, strict=True)
        ]
    if any(isinstance(fit, AR1Fit) for fit in fits):
        rows["rho"] = [f"{fit.rho:.{digits}f}" if isinstance(fit, AR1Fit) else "" for fit in fits]
    return rows
