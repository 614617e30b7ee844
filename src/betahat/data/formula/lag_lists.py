"""Expand `lag(x, [1, 2])` to `(lag(x, 1) + lag(x, 2))`, and likewise `diff`.

The expansion rewrites formulaic's tokens, so later stages see only calls with one integer. It has
three steps, because the first and last are cached and the second may read the caller's variables:
`find_lag_arguments`, `evaluate_lag_arguments` and `expand_lag_lists`.
"""

import ast
import builtins
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Set, Sized
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
lazy from formulaic.parser.types import Token

from betahat.caller import get_caller_namespace
from betahat.data.formula.functions import get_builtin_functions
from betahat.data.formula.operator_checks import MAX_COLUMNS
from betahat.errors import InputError

# For each LagArgument, its integers, or None if it is not a list.
type LagLists = tuple[tuple[int, ...] | None, ...]

_LAG_FUNCTIONS = ("lag", "diff")
# The functions, other than NumPy's ufuncs, that map one column to one factor. A list in their
# first argument can only mean one term for each lag.
_SINGLE_COLUMN_FUNCTIONS = frozenset(
    "I C lag diff center scale standardize abs exp exp2 exp10 log log2 log10 log1p sqrt".split()
)
# An argument with one of these nodes is not expanded, so that `compile_expression` rejects it.
_UNSUPPORTED_NODES = (ast.BitXor, ast.Lambda, ast.comprehension, ast.NamedExpr)


class LagArgument(NamedTuple):
    """An argument `n` of `lag` or `diff` that may evaluate to a list.

    Attributes:
        token_index: The index of the token that contains the call.
        argument_index: Its index in `_list_period_nodes` of that token's syntax tree.
        factor_name: The token as the user wrote it, for error messages.
        code: The compiled argument.
        variable_names: The variables that it reads. Columns take precedence for these.
        function_names: The functions that it calls by a bare name, except `range`.
        is_list_syntax: Whether it is a list, tuple or set display, or a call of `range`.
    """

    token_index: int
    argument_index: int
    factor_name: str
    code: CodeType
    variable_names: tuple[str, ...]
    function_names: tuple[str, ...]
    is_list_syntax: bool

    @property
    def is_constant(self) -> bool:
        return not (self.variable_names or self.function_names)


class _LagCountError(Exception):
    """A list or range has more than MAX_COLUMNS items."""


def find_lag_arguments(
    tokens: Sequence[Token], restore_text: Callable[[str], str]
) -> tuple[LagArgument, ...]:
    """Return the arguments `n` in `tokens` that are not literal scalars.

    Args:
        restore_text: Replaces the parser's placeholders with the user's text.
    """
    arguments = []
    for token_index, token in enumerate(tokens):
        if token.kind is not Token.Kind.PYTHON or not (
            "lag(" in token.token or "diff(" in token.token
        ):
            continue
        tree = ast.parse(token.token, mode="eval")
        for argument_index, node in enumerate(_list_period_nodes(tree)):
            if isinstance(node, ast.Constant):
                continue
            try:
                expression = ast.parse(restore_text(ast.unparse(node)), mode="eval")
            except SyntaxError:  # It is starred, or has a quoted column name.
                continue
            if not any(isinstance(child, _UNSUPPORTED_NODES) for child in ast.walk(expression)):
                factor_name = restore_text(token.token)
                arguments.append(
                    _compile_argument(expression, token_index, argument_index, factor_name)
                )
    return tuple(arguments)


def _list_period_nodes(tree: ast.AST) -> list[ast.expr]:
    """Return the argument `n`, or `offset`, of each call of `lag` or `diff` in `tree`."""
    nodes = []
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and ast.unparse(call.func) in _LAG_FUNCTIONS:
            nodes += call.args[1:2]
            nodes += [keyword.value for keyword in call.keywords if keyword.arg in ("n", "offset")]
    return nodes


def _compile_argument(
    expression: ast.Expression, token_index: int, argument_index: int, factor_name: str
) -> LagArgument:
    """Compile `expression`, with `range` and `np.arange` replaced by versions that check size."""
    body = expression.body
    is_list_syntax = isinstance(body, ast.List | ast.Tuple | ast.Set)
    calls = [node for node in ast.walk(expression) if isinstance(node, ast.Call)]
    for call in calls:
        function_name = ast.unparse(call.func)
        if function_name in ("range", "np.arange") and not call.keywords:
            is_list_syntax = is_list_syntax or call is body
            replacement = _build_range if function_name == "range" else _build_arange
            call.func = ast.Name(replacement.__name__, ast.Load())
    function_nodes = {call.func for call in calls}
    name_nodes = [
        node
        for node in ast.walk(expression)
        if isinstance(node, ast.Name) and node.id not in _EVALUATION_GLOBALS
    ]
    return LagArgument(
        token_index=token_index,
        argument_index=argument_index,
        factor_name=factor_name,
        code=compile(ast.fix_missing_locations(expression), "<formula>", "eval"),
        variable_names=tuple(node.id for node in name_nodes if node not in function_nodes),
        function_names=tuple(node.id for node in name_nodes if node in function_nodes),
        is_list_syntax=is_list_syntax,
    )


def _build_range(*arguments: int) -> range:
    """Return `range(*arguments)`. Raise if it is too long, before `list()` can allocate it."""
    lags = range(*arguments)
    if lags[MAX_COLUMNS:]:  # len() overflows above 2^63.
        raise _LagCountError
    return lags


def _build_arange(*arguments: int) -> Any:
    """Return `np.arange(*arguments)` for integers. Raise if it is too long, before allocating."""
    return np.array(_build_range(*arguments))


_EVALUATION_GLOBALS = {
    "__builtins__": {},
    _build_range.__name__: _build_range,
    _build_arange.__name__: _build_arange,
}


def evaluate_lag_arguments(
    arguments: Sequence[LagArgument], columns: Sequence[str], other_columns: Sequence[str]
) -> LagLists:
    """Return the integers of each argument, or None for one that is not a list.

    Args:
        columns: With `other_columns`, the table's columns, which shadow the caller's variables.

    Raises:
        InputError: A list cannot be evaluated, or is empty, too long or not a list of integers.
    """
    namespace = get_caller_namespace()
    lag_lists = []
    for argument in arguments:
        try:
            variables = _resolve_names(argument, namespace, columns, other_columns)
            value = eval(argument.code, _EVALUATION_GLOBALS, variables)
        except _LagCountError:
            raise _make_lag_count_error(argument) from None
        except Exception as error:
            if argument.is_list_syntax:
                raise InputError(
                    f"Cannot evaluate the lags of {argument.factor_name}: "
                    f"{str(error).rstrip('.')}. Use integers or variables that hold them, as in "
                    "lag(x, [1, 2]) or lag(x, range(1, p + 1))."
                ) from error
            value = None  # FormulaEvaluator can also read columns, and reports its own errors.
        lag_lists.append(None if type(value) is int else _convert_to_lags(value, argument))
    return tuple(lag_lists)


def _resolve_names(
    argument: LagArgument,
    namespace: Mapping[str, Any],
    columns: Sequence[str],
    other_columns: Sequence[str],
) -> dict[str, Any]:
    """Return the value of each name in `argument`. Raise NameError for a column or unknown name."""
    values = {}
    for name in argument.variable_names:
        if name in columns or name in other_columns:
            raise NameError(f"{name!r} is a column of the data, which shadows any variable")
        try:
            values[name] = np if name == "np" else namespace[name]
        except KeyError:
            raise NameError(f"the variable {name!r} is not defined") from None
    for name in argument.function_names:
        function = get_builtin_functions().get(name)
        if function is None:
            function = namespace.get(name, getattr(builtins, name, None))
        if function is None:
            raise NameError(f"the function {name!r} is not defined")
        values[name] = function
    return values


def _convert_to_lags(value: Any, argument: LagArgument) -> tuple[int, ...] | None:
    """Return the distinct integers of the sequence `value` in order, or None for a scalar."""
    name = argument.factor_name
    if isinstance(value, Set | Mapping | Iterator):
        raise InputError(
            f"In {name}, n must be an integer, list, tuple, range or array, not "
            f"{type(value).__name__}. Convert it with sorted() or list()."
        )
    is_scalar = isinstance(value, str | bytes) or getattr(value, "ndim", 1) == 0
    if is_scalar or not isinstance(value, Sized):
        return None
    sequence: Any = value
    if len(sequence[: MAX_COLUMNS + 1] if isinstance(value, range) else value) > MAX_COLUMNS:
        raise _make_lag_count_error(argument)
    if len(sequence) == 0:
        raise InputError(
            f"In {name}, the list of lags is empty: n={reprlib.repr(value)}. Pass at least one "
            "lag, or remove the term. A range excludes its stop: range(1, 3) is lags 1 and 2."
        )
    for item in sequence:
        if isinstance(item, bool | np.timedelta64) or not isinstance(item, int | np.integer):
            raise InputError(
                f"In {name}, each lag must be an integer, not {reprlib.repr(item)}. Pass a flat "
                "list of integers, as in lag(x, [1, 2])."
            )
    lags = tuple(dict.fromkeys(map(int, sequence)))
    if len(lags) < len(sequence) and hasattr(value, "shape"):  # Probably a lag for each row.
        raise InputError(
            f"In {name}, n is an array with repeated values, but a lag cannot vary by row. For one "
            "term for each distinct lag, pass np.unique(n)."
        )
    return lags


def _make_lag_count_error(argument: LagArgument) -> InputError:
    return InputError(
        f"{argument.factor_name} has more lags than the limit of {MAX_COLUMNS:,} columns. Use "
        "fewer lags."
    )


def expand_lag_lists(
    tokens: Sequence[Token], arguments: Sequence[LagArgument], lag_lists: LagLists
) -> list[Token]:
    """Return `tokens`, with each that contains a list replaced by a parenthesized sum.

    Raises:
        InputError: A list is in the response, or its expansion includes the response or would
            be ambiguous.
    """
    response_stop = next(
        index
        for index, token in enumerate(tokens)
        if token.kind is Token.Kind.OPERATOR and "~" in token.token
    )
    replacements: dict[int, list[Token]] = {}  # By token index.
    for argument, lags in zip(arguments, lag_lists, strict=True):
        if lags is None:
            continue
        name = argument.factor_name
        token_index = argument.token_index
        if token_index < response_stop:
            raise InputError(
                f"The response {name} has a list of lags. Pass one integer as n, or for ols_many "
                "write each response: lag(y, -1) + lag(y, -2) ~ x."
            )
        if token_index in replacements:
            raise InputError(
                f"{name} has more than one list of lags, which could be paired or crossed. Write "
                "out all but one list, or for every product write lag(x, [1, 2]):lag(z, [1, 2])."
            )
        if token_index + 1 < len(tokens) and tokens[token_index + 1].token in ("**", "^"):
            exponent = "".join(token.token for token in tokens[token_index + 2 : token_index + 3])
            raise InputError(
                f"{name}**{exponent} is ambiguous. For a power of each lag, write "
                f"I({name}**{exponent}). For their interactions, write ({name})**{exponent}."
            )
        texts = _substitute_lags(tokens[token_index].token, argument, lags)
        _check_response_excluded(tokens[:response_stop], texts, argument, lags)
        replacements[token_index] = _build_sum_tokens(texts)
    return [
        replacement
        for index, token in enumerate(tokens)
        for replacement in replacements.get(index, [token])
    ]


def _substitute_lags(text: str, argument: LagArgument, lags: tuple[int, ...]) -> list[str]:
    """Return the expression `text` once for each of `lags`, with that lag as `argument`."""
    tree = ast.parse(text, mode="eval")
    list_node = _list_period_nodes(tree)[argument.argument_index]
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    parent = parents[list_node]
    call = parents[parent] if isinstance(parent, ast.keyword) else parent
    node = call
    while parents[node] is not tree:
        if not _is_columnwise(parents[node], operand=node):
            raise InputError(
                f"{argument.factor_name} is ambiguous: the operation around the list of lags "
                "could apply to each lag or to all of them together. Write one term for each lag, "
                "with an integer as n."
            )
        node = parents[node]
    lag_node = ast.Constant(0)
    if isinstance(parent, ast.keyword):
        parent.value = lag_node
    else:
        assert isinstance(parent, ast.Call)
        parent.args[1] = lag_node
    texts = []
    for lag in lags:
        lag_node.value = lag
        texts.append(ast.unparse(tree))
    return texts


def _check_response_excluded(
    response_tokens: Sequence[Token],
    texts: Sequence[str],
    argument: LagArgument,
    lags: tuple[int, ...],
) -> None:
    """Raise InputError if one of `texts`, or the call that has its lag, equals a response.

    The parser compares terms by their text, so it cannot detect that `lag(y, 0)` is `y`.
    """
    responses = {
        _normalize_lags(token.token): token.token
        for token in response_tokens
        if token.kind is Token.Kind.PYTHON
        or (token.kind is Token.Kind.NAME and token.token.isidentifier())
    }
    for lag, text in zip(lags, texts, strict=True):
        expressions = [text]
        if lag == 0:  # A transform of the current response, as in y ~ log(lag(y, [0, 1])).
            nodes = ast.walk(ast.parse(text, mode="eval"))
            expressions += [ast.unparse(node) for node in nodes if _is_zero_lag(node)]
        for expression in expressions:
            if response := responses.get(_normalize_lags(expression)):
                raise InputError(
                    f"{argument.factor_name} with n={lag} puts the response {response!r} on both "
                    f"sides of the formula. Remove {lag} from the list. A range starts at 0 by "
                    "default: lags 1 to p are range(1, p + 1)."
                )


def _normalize_lags(text: str) -> str:
    """Return `text` in a form in which equivalent calls of `lag`, `diff` and `I` are equal."""
    return ast.unparse(_LagNormalizer().visit(ast.parse(text, mode="eval")))


def _is_zero_lag(node: ast.AST) -> bool:
    return (
        isinstance(node, ast.Call)
        and ast.unparse(node.func) == "lag"
        and ast.unparse(_get_period_node(node)) == "0"
    )


def _get_period_node(call: ast.Call) -> ast.expr:
    """Return the argument `n`, or `offset`, of a call of `lag` or `diff`, or its default."""
    nodes = [keyword.value for keyword in call.keywords if keyword.arg in ("n", "offset")]
    return [*nodes, *call.args[1:2], ast.Constant(1)][0]


class _LagNormalizer(ast.NodeTransformer):
    """Replaces `I(x)` and `lag(x, 0)` with `x`, and makes `n` and `by` positional arguments."""

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        function_name = ast.unparse(node.func)
        if not node.args or function_name not in ("I", *_LAG_FUNCTIONS):
            return node
        if function_name == "I" or _is_zero_lag(node):
            return node.args[0]
        by_nodes = [keyword.value for keyword in node.keywords if keyword.arg == "by"]
        arguments = [node.args[0], _get_period_node(node), *node.args[2:], *by_nodes]
        return ast.Call(node.func, arguments, [])


def _is_columnwise(node: ast.AST, operand: ast.AST) -> bool:
    """Return whether `node` would treat each column of its child `operand` independently."""
    match node:
        case ast.BinOp():
            return not isinstance(node.op, ast.MatMult)
        case ast.UnaryOp() | ast.BoolOp():
            return True
        case ast.Compare():
            is_membership = any(isinstance(operator, ast.In | ast.NotIn) for operator in node.ops)
            return operand is node.left or not is_membership
        case ast.Call(func=ast.Name(name)):
            return name in _SINGLE_COLUMN_FUNCTIONS and operand in node.args[:1]
        case ast.Call(func=ast.Attribute(ast.Name("np"), name)):
            function = getattr(np, name, None)
            is_elementwise = isinstance(function, np.ufunc) and function.signature is None
            return is_elementwise or name in ("where", "clip", "round")
    return False


def _build_sum_tokens(texts: Sequence[str]) -> list[Token]:
    """Return the tokens of the parenthesized sum of the expressions `texts`.

    The sum is a balanced tree. formulaic copies its terms at each `+`, so a chain is quadratic.
    """
    if len(texts) == 1:
        return [Token(texts[0], kind=Token.Kind.PYTHON)]
    middle = len(texts) // 2
    return [
        Token("(", kind=Token.Kind.CONTEXT),
        *_build_sum_tokens(texts[:middle]),
        Token("+", kind=Token.Kind.OPERATOR),
        *_build_sum_tokens(texts[middle:]),
        Token(")", kind=Token.Kind.CONTEXT),
    ]
