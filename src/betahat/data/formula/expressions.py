"""Compile a formula's Python expressions, and inspect their syntax trees."""

import ast
import keyword
import math
import numbers
import re
import unicodedata
from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from betahat.data.formula.parser import QUOTED_PATTERN, Factor, Term, get_quoted_name, quote_name
from betahat.data.formula.rewriter import NUMPY_COMPARISONS, ExpressionRewriter
from betahat.errors import InputError

TIME_FUNCTIONS = frozenset({"lag", "diff", "trend", "season"})
NAMESPACES = frozenset({"np", "contr"})
_CONTRAST_NAMES = ("Treatment", "Sum", "Helmert", "Diff", "Poly")


class CompiledExpression(NamedTuple):
    """The code of a factor's expression, and the names that it uses.

    Attributes:
        code: The rewritten expression, which calls the methods of a FormulaEvaluator.
        tree: The syntax tree before rewriting. Quoted names are encoded as identifiers.
        called_names: The functions that are called by a bare name.
        variable_names: The columns and caller's objects that it reads, except the namespaces `np`
            and `contr`.
        operand_names: The variables that are used in arithmetic or as the result.
        argument_names: The variables that are passed to a function, which may accept labels.
        uncoded_names: The variables that are used outside `C()` and `by=`.
        basis_parameter_calls: The indices of the calls that compute a parameter of `poly` or of a
            spline.
    """

    code: CodeType
    tree: ast.expr
    called_names: frozenset[str]
    variable_names: list[str]
    operand_names: tuple[str, ...]
    argument_names: tuple[str, ...]
    uncoded_names: tuple[str, ...]
    basis_parameter_calls: frozenset[int]


class _VariableUsage(Enum):
    """How an expression uses a variable, which determines whether it may hold text."""

    OPERAND = auto()
    ARGUMENT = auto()
    COMPARISON = auto()


@lru_cache(maxsize=1024)
def compile_expression(text: str) -> CompiledExpression:
    """Compile the expression `text`. Results are cached, and must not be modified."""
    quoted_names: dict[str, str] = {}  # By the identifier that replaces each.

    def encode_quoted_name(match: re.Match[str]) -> str:
        if not (name := get_quoted_name(match)):
            return match[0]
        identifier = "_quoted_" + name.encode().hex()
        quoted_names[identifier] = name
        return identifier

    source = QUOTED_PATTERN.sub(encode_quoted_name, text).strip()
    tree = ast.parse(source, mode="eval").body
    nodes = list(ast.walk(tree))
    _check_syntax(nodes, text)
    function_nodes = [
        node.func
        for node in nodes
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    ]
    contrast_nodes = _find_contrast_names(tree)
    names_by_identifier = {
        node.id: quoted_names.get(node.id, node.id)
        for node in nodes
        if isinstance(node, ast.Name) and node not in function_nodes and node not in contrast_nodes
    }
    root = ast.parse(source, mode="eval")  # A second tree, since rewriting modifies it.
    rewriter = ExpressionRewriter(names_by_identifier, _find_contrast_names(root))
    code = compile(ast.fix_missing_locations(rewriter.visit(root)), "<formula>", "eval")
    used_namespaces = NAMESPACES.intersection(
        ast.unparse(node.value) for node in nodes if isinstance(node, ast.Attribute)
    )
    usages = [
        (names_by_identifier[identifier], usage)
        for identifier, usage in _find_usages(tree, _VariableUsage.OPERAND)
    ]
    return CompiledExpression(
        code=code,
        tree=tree,
        called_names=frozenset(node.id for node in function_nodes),
        variable_names=[
            name for name in names_by_identifier.values() if name not in used_namespaces
        ],
        operand_names=tuple(name for name, usage in usages if usage is _VariableUsage.OPERAND),
        argument_names=tuple(name for name, usage in usages if usage is _VariableUsage.ARGUMENT),
        uncoded_names=tuple(name for name, _ in usages),
        basis_parameter_calls=frozenset(rewriter.basis_parameter_calls),
    )


def _check_syntax(nodes: list[ast.AST], text: str) -> None:
    """Raise InputError if the nodes of `text` include unsupported or error-prone syntax."""
    if any(isinstance(node, ast.BitXor) for node in nodes):
        raise InputError(f"In {text}, '^' is not exponentiation. Write {text.replace('^', '**')}.")
    for node in nodes:
        operands = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
        operators = (getattr(operand, "op", None) for operand in operands)
        if any(isinstance(operator, ast.BitAnd | ast.BitOr) for operator in operators):
            raise InputError(
                f"In {text}, & and | have higher precedence than the comparisons. Put each "
                "comparison in parentheses: I((a == 1) & (b == 0))."
            )
    if any(isinstance(node, ast.Lambda | ast.comprehension | ast.NamedExpr) for node in nodes):
        raise InputError(
            f"{text} contains a lambda, a comprehension or :=, which formulas do not support. Move "
            "it into a function, and call that."
        )


def _find_contrast_names(tree: ast.AST) -> list[ast.Name]:
    """Return the identifiers that name a contrast without calling it, as in `C(g, Sum)`."""
    return [
        argument
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and split_call(node)[0] == "C"
        for argument in _list_second_arguments(node, keyword_names=("contrasts",))
        if isinstance(argument, ast.Name) and argument.id in _CONTRAST_NAMES
    ]


def _list_second_arguments(call: ast.Call, keyword_names: tuple[str, ...]) -> list[ast.expr]:
    """Return the second positional argument of `call`, if any, and those in `keyword_names`."""
    keyword_values = (argument.value for argument in call.keywords if argument.arg in keyword_names)
    return [*call.args[1:2], *keyword_values]


def _find_usages(node: ast.AST, usage: _VariableUsage) -> Iterator[tuple[str, _VariableUsage]]:
    """Yield each variable outside `C()` and `by=`, with how its values are used."""
    children = [(child, usage) for child in ast.iter_child_nodes(node)]
    match node:
        case ast.Name():
            yield node.id, usage
        case ast.Call(func=ast.Name("C")):
            return
        case ast.Call(func=ast.Name("I" | "lag")):
            children = [(child, usage) for child in node.args[:1]]
        case ast.Call(func=ast.Name("diff")):
            children = [(child, _VariableUsage.OPERAND) for child in node.args[:1]]
        case ast.Call():
            name = ast.unparse(node.func)
            usage = _VariableUsage.COMPARISON if name in NUMPY_COMPARISONS else usage
            if name != "np.where" and name not in NUMPY_COMPARISONS:
                usage = _VariableUsage.ARGUMENT
            children = [(child, usage) for child in (*node.args, *node.keywords)]
            if not isinstance(node.func, ast.Name):
                children.append((node.func, _VariableUsage.ARGUMENT))
        case ast.Compare():
            children = [(child, _VariableUsage.COMPARISON) for child, _ in children]
        case ast.Attribute() | ast.Subscript():
            children = [(child, _VariableUsage.ARGUMENT) for child, _ in children]
        case ast.BinOp() | ast.UnaryOp() | ast.BoolOp():
            children = [(child, _VariableUsage.OPERAND) for child, _ in children]
    for child, child_usage in children:
        yield from _find_usages(child, child_usage)


def list_term_variables(term: Term) -> list[str]:
    """Return the names of the columns and caller's objects that `term` reads."""
    return [name for factor in term.factors for name in list_factor_variables(factor)]


def list_factor_variables(factor: Factor) -> list[str]:
    """Return the names of the columns and caller's objects that `factor` reads."""
    if factor.is_column:
        return [factor.text]
    return compile_expression(factor.text).variable_names.copy()


def list_called_names(term: Term) -> frozenset[str]:
    """Return the functions that `term` calls by a bare name."""
    expressions = (
        compile_expression(factor.text) for factor in term.factors if not factor.is_column
    )
    return frozenset().union(*(expression.called_names for expression in expressions))


def list_operations(term: Term) -> set[str]:
    """Return the unqualified names of the functions and methods that `term` calls.

    The result includes "compare" if `term` has a comparison or a conditional expression.
    """
    nodes = [node for factor in term.factors for node in ast.walk(get_syntax_tree(factor))]
    operations = {
        split_call(node)[0].rpartition(".")[2] for node in nodes if isinstance(node, ast.Call)
    }
    if any(isinstance(node, ast.Compare | ast.IfExp) for node in nodes):
        operations.add("compare")
    return operations


@lru_cache(maxsize=1024)
def get_coded_variable(factor: Factor) -> str:
    """Return the expression that `factor` codes: "g" for each of g, C(g) and C(g, 'b').

    A factor with custom contrasts, which may span fewer dimensions, is returned in full.
    """
    node = get_syntax_tree(factor)
    if not (isinstance(node, ast.Call) and split_call(node)[0] == "C" and node.args):
        return ast.unparse(node)
    for contrast in _list_second_arguments(node, keyword_names=("contrasts",)):
        name = ast.unparse(getattr(contrast, "func", contrast))
        is_standard = name in _CONTRAST_NAMES or (
            name.startswith("contr.") and name != "contr.custom"
        )
        if not (is_standard or isinstance(contrast, ast.Constant)):  # It may be a matrix.
            return ast.unparse(node)
    return ast.unparse(node.args[0])


def compute_max_lag(node: ast.AST, caller_objects: dict[str, Any]) -> float:
    """Return the largest total lag in `node`, or infinity if `get_lag_periods` is None for one."""
    inner_lag = max(
        (compute_max_lag(child, caller_objects) for child in ast.iter_child_nodes(node)), default=0
    )
    if isinstance(node, ast.Call) and split_call(node)[0] in ("lag", "diff"):
        periods = get_lag_periods(node, caller_objects)
        return math.inf if periods is None else inner_lag + periods
    return inner_lag


def get_lag_periods(node: ast.Call, caller_objects: dict[str, Any]) -> int | None:
    """Return the argument `n` of a call of `lag` or `diff`.

    Returns None unless it is a nonnegative integer, as a literal or a name in `caller_objects`.
    """
    arguments = _list_second_arguments(node, keyword_names=("n", "offset"))
    if not arguments:
        return 1
    argument = arguments[-1]
    if isinstance(argument, ast.Name):
        periods = caller_objects.get(argument.id)
    else:
        periods = getattr(argument, "value", None)
    return int(periods) if isinstance(periods, numbers.Integral) and int(periods) >= 0 else None


def get_syntax_tree(factor: Factor) -> ast.expr:
    """Return the cached syntax tree of `factor`, which must not be modified."""
    text = quote_name(factor.text) if _needs_quotes(factor) else factor.text
    return compile_expression(text).tree


def unparse_expression(node: ast.expr) -> str:
    """Return the text of a node from `get_syntax_tree`, with its quoted names restored."""

    def decode_quoted_name(match: re.Match[str]) -> str:
        return quote_name(bytes.fromhex(match[1]).decode())

    return re.sub(r"_quoted_(\w+)", decode_quoted_name, ast.unparse(node))


def split_call(node: ast.expr) -> tuple[str, list[ast.expr]]:
    """Return a call's function name, without `np.`, and its positional arguments.

    Both are empty if `node` is not a call.
    """
    if not isinstance(node, ast.Call):
        return "", []
    return ast.unparse(node.func).removeprefix("np."), node.args


def _needs_quotes(factor: Factor) -> bool:
    text = factor.text
    return factor.is_column and (
        not (text.isidentifier() and text.isascii()) or keyword.iskeyword(text)
    )


def resolve_unicode_name(name: str, column_names: tuple[str, ...]) -> str:
    """Return the column name whose NFKC normal form is `name`, or else `name`.

    Python normalizes identifiers to NFKC, so a parsed name may differ from the column's.
    """
    if name in column_names or name.isascii():
        return name
    matches = (column for column in column_names if unicodedata.normalize("NFKC", column) == name)
    return next(matches, name)
