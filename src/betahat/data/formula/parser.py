"""Parse formula text into terms.

formulaic does the parsing. It is slow to import, so it is imported on first use.
"""

import ast
import keyword
import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

lazy from formulaic.errors import FormulaicError
lazy from formulaic.parser import DefaultFormulaParser

from betahat.data.formula.lag_lists import (
    LagArgument,
    LagLists,
    evaluate_lag_arguments,
    expand_lag_lists,
    find_lag_arguments,
)
from betahat.data.formula.operator_checks import (
    AVAILABLE_COLUMNS_KEY,
    MAX_COLUMNS,
    check_operators,
    get_operator_symbol,
)
from betahat.errors import InputError

_STRING_PATTERN = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
# A string literal, or a column's name in backticks or in patsy's Q('...').
QUOTED_PATTERN = re.compile(
    rf"(?P<string>{_STRING_PATTERN})|`(?P<backticked>[^`]*)`|(?<![\w.])Q\(\s*(?P<patsy>{_STRING_PATTERN})\s*\)"
)
_PLACEHOLDER_PATTERN = re.compile(r"_quoted(\d+)_|'_string(\d+)_'")
# A match of QUOTED_PATTERN, or an identifier with any dotted suffixes.
_TOKEN_PATTERN = re.compile(
    QUOTED_PATTERN.pattern + r"|(?<![\w.])(?P<bare>[^\W\d][\w.]*)(?P<call>(?=\s*\())?"
)
# The keywords that cannot occur in a formula's expressions, so can only be column names.
_RESERVED_NAMES = frozenset(keyword.kwlist) - set(
    "and or not in is if else None True False".split()
)


class Factor(NamedTuple):
    """A column name or a Python expression.

    Attributes:
        text: The column name, or the expression with its non-identifier names quoted.
        is_column: Whether `text` is a column name.
        label: The expression as the user wrote it, if that differs from `text`.
    """

    text: str
    is_column: bool
    label: str = ""

    @property
    def name(self) -> str:
        return self.label or self.text


class Term(NamedTuple):
    """A product of factors."""

    name: str
    factors: tuple[Factor, ...]


class Formula(NamedTuple):
    """A parsed formula. `terms` is sorted by interaction order, and excludes the intercept."""

    responses: tuple[Term, ...]
    terms: tuple[Term, ...]
    intercept: bool


def get_quoted_name(match: re.Match[str]) -> str | None:
    """Return the column name in a match of QUOTED_PATTERN, or None if it is a string literal."""
    return ast.literal_eval(match["patsy"]) if match["patsy"] else match["backticked"]


def quote_name(name: str) -> str:
    """Return the text that refers to the column `name` in an expression."""
    return f"Q({name!r})" if "`" in name else f"`{name}`"


class _PlaceholderTable:
    """Substitutes placeholders for the names and string literals that formulaic would misparse."""

    def __init__(self, columns: tuple[str, ...]) -> None:
        self._dotted_columns = {name for name in columns if "." in name}
        self._names: list[str] = []
        self._unquoted_names: set[str] = set()
        self._string_literals: list[str] = []

    def substitute_name(self, name: str) -> str:
        """Return a placeholder for `name`, or `name` itself if it is an ordinary identifier."""
        is_identifier = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        if is_identifier and not _PLACEHOLDER_PATTERN.search(name):
            return name
        if name not in self._names:
            self._names.append(name)
        return f"_quoted{self._names.index(name)}_"

    def substitute_token(self, match: re.Match[str]) -> str:
        """Return the replacement for a match of _TOKEN_PATTERN."""
        if name := get_quoted_name(match):
            return self.substitute_name(name)
        if match["string"] and re.search(r"[][(){}`]", match[0]) and "\\" not in match[0]:
            if (literal := repr(match[0][1:-1])) not in self._string_literals:
                self._string_literals.append(literal)
            return f"'_string{self._string_literals.index(literal)}_'"
        if match["bare"] and (name := self._find_column_prefix(match)):
            self._unquoted_names.add(name)
            return self.substitute_name(name) + match[0].removeprefix(name)
        return match[0]

    def _find_column_prefix(self, match: re.Match[str]) -> str | None:
        """Return the dotted column name, keyword or placeholder that starts an identifier."""
        parts = match["bare"].split(".")
        # In a call, the last part is the method's name.
        max_part_count = len(parts) if match["call"] is None else len(parts) - 1
        for part_count in range(max_part_count, 1, -1):
            if (name := ".".join(parts[:part_count])) in self._dotted_columns:
                return name
        if _PLACEHOLDER_PATTERN.search(parts[0]):
            return parts[0]
        is_python_keyword = parts[0] in ("for", "lambda") and re.match(
            r"\s+[\w(]|\s*:", match.string[match.end() :]
        )
        return parts[0] if parts[0] in _RESERVED_NAMES and not is_python_keyword else None

    def restore_text(self, text: str, mode: Literal["column", "expression", "label"]) -> str:
        """Replace the placeholders in `text` with the original names and string literals.

        Names are unquoted in "column" mode, quoted in "expression" mode, and quoted only where the
        user quoted them in "label" mode.
        """

        def restore_match(match: re.Match[str]) -> str:
            if match[2]:
                return self._string_literals[int(match[2])]
            name = self._names[int(match[1])]
            is_bare = mode == "column" or (mode == "label" and name in self._unquoted_names)
            return name if is_bare else quote_name(name)

        return _PLACEHOLDER_PATTERN.sub(restore_match, text)


def parse_formula(
    text: str,
    columns: tuple[str, ...],
    allow_multiple_responses: bool,
    other_columns: Sequence[str] = (),
) -> Formula:
    """Return the parsed formula. Results are cached.

    A list of lags may use the caller's variables. They are read on every call, and the resulting
    lags are part of the cache key.

    Args:
        text: The formula, such as "y ~ a + b".
        columns: The columns that `.` expands to, unless they are in the response.
        allow_multiple_responses: Whether the left side may be a sum, as in "y1 + y2 ~ x".
        other_columns: The table's remaining columns, which the formula may also name.

    Raises:
        InputError: `text` is invalid, or uses a formula operator for arithmetic.
    """
    if "." not in text:  # The columns do not affect the result, so omit them from the cache key.
        result = _parse_cached(text, (), allow_multiple_responses, ())
    else:
        result = _parse_cached(text, columns, allow_multiple_responses, tuple(other_columns))
    if isinstance(result, Formula):
        return result
    formula = result.parse(evaluate_lag_arguments(result.lag_arguments, columns, other_columns))
    assert isinstance(formula, Formula)
    return formula


class _FormulaTemplate(NamedTuple):
    """A formula whose terms depend on the caller's variables, as in `lag(x, lags)`.

    Attributes:
        lag_arguments: The arguments to evaluate.
        parse: `_parse_cached`, with every argument bound except `lag_lists`.
    """

    lag_arguments: tuple[LagArgument, ...]
    parse: Callable[[LagLists], Formula | _FormulaTemplate]


@lru_cache(maxsize=512)
def _parse_cached(
    text: str,
    columns: tuple[str, ...],
    allow_multiple_responses: bool,
    other_columns: tuple[str, ...],
    lag_lists: LagLists | None = None,
) -> Formula | _FormulaTemplate:
    """Return the formula, or a template if it needs `lag_lists` and that is None."""
    parser = DefaultFormulaParser()
    placeholders = _PlaceholderTable(columns + other_columns)
    context = {AVAILABLE_COLUMNS_KEY: [placeholders.substitute_name(name) for name in columns]}
    try:
        substituted_text = _TOKEN_PATTERN.sub(placeholders.substitute_token, text)
        tokens = list(parser.get_tokens_from_formula(substituted_text, context=context))
        tree: Any = parser.get_ast_from_tokens(tokens, context=context)
        if get_operator_symbol(tree) != "~" or len(tree.args) != 2:
            raise InputError(f"The formula {text!r} needs a response, as in 'y ~ a + b'.")
        lag_arguments = find_lag_arguments(tokens, partial(placeholders.restore_text, mode="label"))
        if lag_arguments and lag_lists is None:
            if not all(argument.is_constant for argument in lag_arguments):
                cache_key = (text, columns, allow_multiple_responses, other_columns)
                return _FormulaTemplate(lag_arguments, partial(_parse_cached, *cache_key))
            lag_lists = evaluate_lag_arguments(lag_arguments, columns=(), other_columns=())
        if lag_lists and any(lag_lists):
            tokens = expand_lag_lists(tokens, lag_arguments, lag_lists)
            tree = parser.get_ast_from_tokens(tokens, context=context)
        check_operators(tree, context, allow_multiple_responses=allow_multiple_responses)
        parsed_terms: Any = parser.get_terms_from_ast(tree, context=context)
    except InputError as error:
        raise InputError(placeholders.restore_text(str(error), "label")) from None
    except (FormulaicError, SyntaxError) as error:
        reason = placeholders.restore_text(str(error).partition("\n")[0], "label")
        remedy = (
            "Put a method call or attribute that follows ')' inside I(...): I(f(x).method())."
            if re.search(r"\)\s*\.[^\W\d]", text)
            else "Put a name with spaces or symbols in backticks."
        )
        raise InputError(
            f"Cannot parse the formula {text!r}: {reason.rstrip('.')}. {remedy}"
        ) from None
    terms = sorted(parsed_terms.rhs, key=lambda term: term.degree)
    formula = Formula(
        responses=tuple(_convert_term(term, placeholders) for term in parsed_terms.lhs),
        terms=tuple(_convert_term(term, placeholders) for term in terms if term.degree),
        intercept=any(term.degree == 0 for term in terms),
    )
    if lag_lists and any(lag_lists) and len(formula.terms) > MAX_COLUMNS:
        raise InputError(
            f"The lists of lags in {text!r} expand to {len(formula.terms):,} terms, which exceeds "
            f"the limit of {MAX_COLUMNS:,} columns. Use fewer lags or interactions."
        )
    if repeated_terms := set(formula.responses) & set(formula.terms):
        raise InputError(
            f"{repeated_terms.pop().name!r} is on both sides of {text!r}. Remove it from one side."
        )
    return formula


def _convert_term(term: Any, placeholders: _PlaceholderTable) -> Term:
    """Convert one of formulaic's terms."""
    factors = tuple(_convert_factor(factor, placeholders) for factor in term.factors)
    factor_names = [
        quote_name(factor.text) if factor.is_column and ":" in factor.text else factor.name
        for factor in factors
    ]
    return Term(":".join(factor_names), factors)


def _convert_factor(factor: Any, placeholders: _PlaceholderTable) -> Factor:
    """Convert one of formulaic's factors."""
    if factor.eval_method.value == "lookup":
        return Factor(placeholders.restore_text(factor.expr, "column"), is_column=True)
    text = placeholders.restore_text(factor.expr, "expression")
    label = placeholders.restore_text(factor.expr, "label")
    return Factor(text, is_column=False, label="" if label == text else label)
