"""Parser of linear restrictions, such as "a = 0, b + 2 * c = 1", into the form R b = q.

The text is translated to a Python expression, and its syntax tree is evaluated to affine forms. An
affine form is a vector of one multiplier for each name, followed by a constant.
"""

import ast
import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from betahat.data.columns import Floats
from betahat.errors import InputError, UnknownKeyError
from betahat.validation import format_suggestion

_NUMBER_PATTERN = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"


def find_term_index(name: str, names: Sequence[str]) -> int:
    """Return the index of `name` in `names`.

    If there is no identical name, whitespace and backticks are ignored.

    Raises:
        UnknownKeyError: No name matches, or several do.
    """
    if name in names:
        return names.index(name)
    normalized_name = _normalize_name(name)
    matching_indices = [
        j for j, candidate in enumerate(names) if _normalize_name(candidate) == normalized_name
    ]
    if len(matching_indices) != 1:
        raise UnknownKeyError(
            f"The model has no term {name!r}. {format_suggestion(name, names, 'terms')}"
        )
    return matching_indices[0]


def _normalize_name(name: str) -> str:
    """Return `name` without whitespace and backticks."""
    return re.sub(r"[\s`]", "", name)


def parse_restrictions(
    hypothesis: str, column_names: Sequence[str], term_columns: dict[str, list[int]]
) -> tuple[Floats, Floats]:
    """Return the matrix R and the vector q of the restrictions R b = q on the coefficients b.

    Args:
        hypothesis: Comma-separated restrictions. One without `=` has a right side of 0, and
            `a = b = 0` is two restrictions.
        column_names: The name of each coefficient.
        term_columns: The column indices of each formula term that is not itself a column, such as
            `C(region)`. A restriction on such a term is repeated for each of its columns.
    """
    names = [*column_names, *term_columns]
    forms = _parse_affine_forms(hypothesis, names)
    column_count = len(column_names)
    expanded_forms = []
    for form in forms:
        term_indices = column_count + np.flatnonzero(form[column_count:-1])
        if len(term_indices) > 1:
            raise InputError(
                f"A restriction in {hypothesis!r} refers to more than one multi-column term. "
                "Use the names of their individual columns."
            )
        column_form = np.append(form[:column_count], form[-1])
        column_indices = term_columns[names[term_indices[0]]] if len(term_indices) else []
        if not column_indices:
            expanded_forms.append(column_form)
        for column_index in column_indices:
            unit_vector = np.eye(1, column_count + 1, column_index)[0]
            expanded_forms.append(column_form + form[term_indices[0]] * unit_vector)
    system = np.array(expanded_forms)
    return system[:, :-1], -system[:, -1]


def _parse_affine_forms(hypothesis: str, names: Sequence[str]) -> Floats:
    """Return one row for each restriction: the affine form of its left side minus its right."""
    differences: list[Floats] = []
    try:
        tree = ast.parse(f"[{_translate_to_python(hypothesis, names)}]", mode="eval").body
        if not isinstance(tree, ast.List) or not tree.elts:
            raise SyntaxError
        for node in tree.elts:
            if isinstance(node, ast.Compare):
                sides = [
                    _evaluate_affine_form(side, len(names))
                    for side in [node.left, *node.comparators]
                ]
                differences.extend(left - right for left, right in pairwise(sides))
            else:
                differences.append(_evaluate_affine_form(node, len(names)))
    except SyntaxError, RecursionError:
        raise InputError(
            f"Cannot parse the hypothesis {hypothesis!r} as linear restrictions. "
            "Use the form 'a = 0, b + 2*c = 1'."
        ) from None
    forms = np.array(differences)
    if not np.isfinite(forms).all() or not forms[:, :-1].any(axis=1).all():
        raise InputError(
            f"Each restriction in {hypothesis!r} must involve a term, and its multipliers and "
            "constant must be finite."
        )
    return forms


def _requires_backticks(name: str, names: Sequence[str]) -> bool:
    """Return whether `name` is also arithmetic on numbers and other `names`, as "2020" or "a-b"."""
    operands = [operand.strip() for operand in re.split(r"[-+*/]", name)]
    return all(
        re.fullmatch(_NUMBER_PATTERN, operand) or (operand != name and operand in names)
        for operand in operands
    )


def _compile_token_pattern(hypothesis: str, names: Sequence[str]) -> re.Pattern[str]:
    """Return a pattern that matches one token, in a named group for each token type."""
    normalized_hypothesis = _normalize_name(hypothesis)
    candidate_names = [
        normalized_name
        for name in names
        if (normalized_name := _normalize_name(name))
        and normalized_name in normalized_hypothesis
        and not _requires_backticks(name, names)
    ]
    candidate_names.sort(key=len, reverse=True)  # so that "a:b" is tried before "a"
    # Whitespace and backticks may separate a name's characters. The lookahead rejects a match
    # that is only the prefix of a longer name.
    name_patterns = [
        "`?" + r"[\s`]*".join(map(re.escape, name)) + r"(?![\w.:\[])(?:`(?!:))?"
        for name in candidate_names
    ]
    term_pattern = "|".join(name_patterns) if name_patterns else "(?!)"  # (?!) never matches
    return re.compile(
        rf"(?P<term>{term_pattern})"
        r"|`(?P<quoted_name>[^`]*)`"
        rf"|(?P<number>{_NUMBER_PATTERN})"
        r"|(?P<equality>==?)"
        r"|(?P<punctuation>[-+*/(),\s])"
        r"|(?P<inequality>[<>!])"
        r"|(?P<unknown_name>[^-+*/,=<>()\s]+(?:\([^()]*\))?(?:\[[^\]]*\])?)"
    )


def _translate_to_python(hypothesis: str, names: Sequence[str]) -> str:
    """Return `hypothesis` as Python source, with `names[j]` replaced by the identifier `b<j>`."""

    def translate_token(token: re.Match[str]) -> str:
        match token.lastgroup:
            case "equality":
                return "=="
            case "number":
                # The cap prevents "inf", which would be parsed as an identifier.
                return f" {min(float(token[0]), 1e308)!r} "
            case "punctuation":
                return token[0]
            case "inequality":
                raise InputError(
                    f"The hypothesis {hypothesis!r} contains an inequality. Write it with '=', "
                    "and pass alternative='greater' or 'less' for a one-sided test."
                )
        return f" b{find_term_index(token[0].strip('`'), names)} "

    return _compile_token_pattern(hypothesis, names).sub(translate_token, hypothesis)


def _evaluate_affine_form(node: ast.expr, name_count: int) -> Floats:
    """Return the `name_count` multipliers of the expression `node`, followed by its constant.

    Raises:
        SyntaxError: The expression is not affine, or divides by 0.
    """
    form = np.zeros(name_count + 1)
    match node:
        case ast.Name(id=identifier):
            form[int(identifier[1:])] = 1
            return form
        case ast.Constant(value=int() | float() as value):
            form[-1] = value
            return form
        case ast.UnaryOp(op=ast.UAdd(), operand=operand):
            return _evaluate_affine_form(operand, name_count)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate_affine_form(operand, name_count)
        case ast.BinOp():
            left = _evaluate_affine_form(node.left, name_count)
            right = _evaluate_affine_form(node.right, name_count)
            match node.op:
                case ast.Add():
                    return left + right
                case ast.Sub():
                    return left - right
                case ast.Mult() if _is_constant(left):
                    return right * float(left[-1])
                case ast.Mult() if _is_constant(right):
                    return left * float(right[-1])
                case ast.Div() if _is_constant(right) and right[-1] != 0:
                    return left / float(right[-1])
    raise SyntaxError


def _is_constant(form: Floats) -> bool:
    return not form[:-1].any()
