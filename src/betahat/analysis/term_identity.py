"""Match the terms of several fits, regardless of the order of an interaction's factors."""

import re
from collections.abc import Sequence

from betahat.data.design import ModelSpec


def align_names(specs: Sequence[ModelSpec]) -> list[dict[str, str]]:
    """For each model, map its column and term names to their first spelling in any model.

    For example, `z:x` maps to `x:z` if an earlier model contains `x:z`.
    """
    first_spellings: dict[str | tuple[str, ...], str] = {}
    alignments = []
    for spec in specs:
        factor_names = _split_interactions(spec)
        alignment = {}
        for name in (*spec.names, *(term for term, _ in spec.list_terms())):
            key = factor_names.get(name, name)
            spelling = first_spellings.get(key) or first_spellings.get(name, name)
            alignment[name] = first_spellings[key] = spelling
            first_spellings.setdefault(name, spelling)
        alignments.append(alignment)
    return alignments


def _split_interactions(spec: ModelSpec) -> dict[str, tuple[str, ...]]:
    """Return the sorted parts of the name of each interaction, and of each of its columns."""
    if spec.schema is None:
        return {}
    names = spec.names
    parts = {}
    for term, (_, column_indices) in zip(spec.schema.formula.terms, spec.list_terms(), strict=True):
        if len(term.factors) > 1:
            # A level or an expression may contain a colon, so split only before a factor's name.
            separator = f":(?={'|'.join(re.escape(factor.name) for factor in term.factors)})"
            parts[term.name] = tuple(sorted(factor.name for factor in term.factors))
            parts |= {
                names[j]: tuple(sorted(re.split(separator, names[j]))) for j in column_indices
            }
    return parts
