"""Reject formulas whose operators were probably meant as arithmetic, or that expand too far.

The formula grammar would silently read `x**2` as `x`, and ignore the `- z` in `x - z`. A `node` is
a node of formulaic's syntax tree: an operator with `args`, or a token. `context` is the dictionary
that formulaic's parser was given.
"""

from typing import Any

from betahat.errors import InputError

MAX_COLUMNS = 5000

# The key under which `context` lists the columns that `.` expands to.
AVAILABLE_COLUMNS_KEY = "__formulaic_variables_available__"

_POWER_SYMBOLS = ("**", "^")
_PYTHON_SYMBOLS = {"^": "**", ":": "*", "+": " + ", "-": " - "}


def get_operator_symbol(node: Any) -> str | None:
    """Return the symbol of an operator node, or None for a token."""
    return node.operator.symbol if hasattr(node, "operator") else None


def check_operators(tree: Any, context: dict[str, Any], *, allow_multiple_responses: bool) -> None:
    """Raise InputError if `tree`, whose root is `~`, misuses an operator or has too many terms."""
    response, _ = tree.args
    nodes = _list_nodes(tree)
    if any(get_operator_symbol(node) == "|" for node, _ in nodes):
        raise InputError(
            "'|' is not a formula operator. For fixed effects pass absorb='key', and for a "
            "logical or write I((a > 0) | (b > 0))."
        )
    response_symbols = (None, ":", "+") if allow_multiple_responses else (None, ":")
    if get_operator_symbol(response) not in response_symbols or _is_literal(response):
        raise InputError(
            "The response must be one column or expression. For arithmetic, write "
            f"I({_format_as_python(response)}) ~ ..."
        )
    for node, enclosing_product in nodes:
        if enclosing_product and _is_literal(node):
            raise _make_arithmetic_error(enclosing_product)
    term_counts: dict[int, int] = {}  # By the id of a node.
    for node, _ in reversed(nodes):
        term_count = _count_terms(node, term_counts, context)
        term_counts[id(node)] = term_count
        if term_count > 4 * MAX_COLUMNS:  # The count is an upper bound that includes duplicates.
            raise InputError(
                f"The formula expands to more than the limit of {MAX_COLUMNS:,} columns. Use "
                "fewer interactions."
            )
        symbol = get_operator_symbol(node)
        if symbol in _POWER_SYMBOLS and term_counts[id(node.args[0])] == 1:  # x**2
            raise _make_arithmetic_error(node)
        if symbol in ("*", ":") and term_count <= 3 and len(_expand_node(node, context)) == 1:
            left, right = node.args
            if _expand_node(left, context) == _expand_node(right, context):  # x*x
                raise _make_arithmetic_error(node)
        elif symbol == "-":
            _check_term_removal(node, context)


def _list_nodes(tree: Any) -> list[tuple[Any, Any]]:
    """Return the nodes below `tree` in breadth-first order, except exponents.

    Each is paired with the outermost product or power that contains it, or None.
    """
    nodes: list[tuple[Any, Any]] = [(side, None) for side in tree.args]
    for node, enclosing_product in nodes:  # The loop also visits the nodes that it appends.
        symbol = get_operator_symbol(node)
        if not enclosing_product and symbol not in ("+", "-", "|"):
            enclosing_product = node
        operands = getattr(node, "args", ())
        if symbol in _POWER_SYMBOLS:
            operands = operands[:1]
        nodes.extend((operand, enclosing_product) for operand in operands)
    return nodes


def _is_literal(node: Any) -> bool:
    return get_operator_symbol(node) is None and node.kind.value == "value"


def _format_as_python(node: Any) -> str:
    """Return `node` as Python arithmetic, for the remedy in an error message."""
    symbol = get_operator_symbol(node)
    if symbol is None:
        return str(node.token)
    operand_texts = [
        f"({_format_as_python(operand)})"
        if get_operator_symbol(operand) and operand.operator.precedence < node.operator.precedence
        else _format_as_python(operand)
        for operand in node.args
    ]
    python_symbol = _PYTHON_SYMBOLS.get(symbol, symbol)
    if len(operand_texts) > 1:
        return python_symbol.join(operand_texts)
    return python_symbol.strip() + "".join(operand_texts)


def _expand_node(node: Any, context: dict[str, Any]) -> set[Any]:
    """Return the terms that `node` expands to."""
    return set(node.to_terms(context=context))


def _make_arithmetic_error(node: Any) -> InputError:
    return InputError(
        "Formula operators combine terms and do no arithmetic. For arithmetic, write "
        f"I({_format_as_python(node)})."
    )


def _check_term_removal(node: Any, context: dict[str, Any]) -> None:
    """Raise InputError if the `-` operator `node` removes a term that its left side lacks."""
    left = node.args[0] if len(node.args) > 1 else None
    right = node.args[-1]
    absent_terms = _expand_node(right, context)
    if left is not None:
        absent_terms -= _expand_node(left, context)
    if all(str(term) == "1" for term in absent_terms):
        return
    while left is not None and get_operator_symbol(left) == "+":
        left = left.args[-1]
    minuend = "" if left is None or _is_literal(left) else f"{_format_as_python(left)} "
    subtrahend = _format_as_python(right)
    raise InputError(
        f"In a formula, '-' removes a term, and {subtrahend} is not among the terms before "
        f"it. To subtract, write I({minuend}- {subtrahend})."
    )


def _count_terms(node: Any, term_counts: dict[int, int], context: dict[str, Any]) -> int:
    """Return an upper bound on the number of terms that formulaic generates to expand `node`.

    Args:
        term_counts: The bound for each operand of `node`, by its id.
    """
    operand_counts = [term_counts.get(id(operand), 1) for operand in getattr(node, "args", ())]
    match get_operator_symbol(node):
        case None:
            return 1
        case ".":
            return len(context[AVAILABLE_COLUMNS_KEY])
        case ":":
            return operand_counts[0] * operand_counts[1]
        case "*":
            return operand_counts[0] * operand_counts[1] + sum(operand_counts)
        case "**" | "^" if (exponent := _format_as_python(node.args[1])).isdigit():
            return int(operand_counts[0] ** min(int(exponent), 64))
    return sum(operand_counts)
