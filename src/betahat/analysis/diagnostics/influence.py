"""Influence measures for rows, and collinearity measures for columns."""

from dataclasses import dataclass

import numpy as np

from betahat.analysis.diagnostics.auxiliary import get_diagnostic_fit
from betahat.data.columns import Floats, Integers
from betahat.engine.residual_statistics import compute_influence
from betahat.results import collinearity
from betahat.results.base_fit import get_least_squares_state, get_state
from betahat.results.fit import Fit
from betahat.results.table import Table, TabularResult


@dataclass(frozen=True, eq=False, repr=False)
class Influence(TabularResult):
    """Influence measures, with one value for each input row. They are NaN for an excluded row.

    Args:
        leverage: The diagonal of the hat matrix.
        studentized: The externally studentized residuals.
        cooks_distance: Cook's distances.
        dffits: The scaled change in a row's fitted value when that row is deleted.
    """

    leverage: Floats
    studentized: Floats
    cooks_distance: Floats
    dffits: Floats

    def _build_table(self) -> Table:
        rows = find_most_influential_rows(self, 10)
        columns = {"position": rows} | {name: values[rows] for name, values in vars(self).items()}
        return Table(columns, notes=["The rows with the largest Cook's distances."])


def find_most_influential_rows(measures: Influence, row_count: int) -> Integers:
    """Return the indices of up to `row_count` rows, by decreasing Cook's distance."""
    distances = np.fmax(measures.cooks_distance, -1)  # NaN becomes -1
    # A subsample gives a lower bound on the cutoff, which avoids sorting every row.
    subsample = np.sort(distances[:: len(distances) // 10_000 + 1])
    cutoff = max(0, subsample[-min(row_count, len(subsample))])
    candidates = np.flatnonzero(distances >= cutoff)
    return candidates[np.argsort(-distances[candidates], kind="stable")[:row_count]]


def influence(fit: Fit) -> Influence:
    """Return each row's leverage, studentized residual, Cook's distance and DFFITS.

    Args:
        fit: A fit whose rows are in memory. Every measure accounts for its weights.
    """
    state = get_state(get_diagnostic_fit(fit, "influence"))
    return Influence(*compute_influence(state.solution, state.get_in_memory_rows()))


def vif(fit: Fit) -> Floats:
    """Return the variance inflation factors, aligned with `fit.names`.

    Each is 1 / (1 - R²) from regressing its column on the others and any absorbed effects. It is
    NaN for the intercept and for aliased terms.

    Args:
        fit: A least-squares fit.
    """
    state = get_least_squares_state(fit)
    return collinearity.compute_vifs(state.spec, state.solution)


def condition_number(fit: Fit) -> float:
    """Return Belsley's condition number: of the weighted design matrix, with unit-norm columns.

    The matrix includes the intercept, so unlike `vif` the result grows with a column's offset. It
    is infinite if a term is aliased.

    Args:
        fit: A least-squares fit.
    """
    state = get_least_squares_state(fit)
    return collinearity.compute_condition_number(state.spec, state.solution)
