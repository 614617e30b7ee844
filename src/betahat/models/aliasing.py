"""Warnings about collinear terms."""

from itertools import compress

import numpy as np

from betahat.caller import warn
from betahat.data.design import ModelSpec
from betahat.engine.batch.records import FitRecords
from betahat.engine.solution import Solution
from betahat.errors import AliasedWarning
from betahat.validation import format_names

# A golden-ratio sequence in [0, 1), which does not align with the period of a regular panel.
_SAMPLE_FRACTIONS = np.arange(1, 33) * 0.6180339887 % 1


def warn_if_aliased(spec: ModelSpec, solution: Solution) -> None:
    factor = solution.factor
    if (factor.rank < len(factor.params) or solution.fixed_effects) and factor.has_aliased_terms:
        names = format_names(compress(spec.names, np.isnan(factor.params)))
        warn(
            f"Aliased: {names}. Each is a linear combination of the terms before it and any "
            "absorbed effects. Its coefficient is NaN, and the other results are those of the fit "
            "without it.",
            AliasedWarning,
        )


def warn_if_always_aliased(spec: ModelSpec, records: FitRecords) -> None:
    """Warn of a term that no fit of a batch estimates. `status` reports the other cases."""
    count = len(records.array)
    sample = FitRecords(records.array[(_SAMPLE_FRACTIONS * count).astype(int)[:count]])
    if sample.has_nan_params.all() and records.has_nan_params.all() and records.has_fit.any():
        leading_axes = tuple(range(records.array.ndim))
        is_always_nan = np.isnan(records.params).all(axis=leading_axes)
        if names := format_names(compress(spec.names, is_always_nan)):
            warn(f"Aliased in every fit, and so NaN throughout: {names}.", AliasedWarning)
