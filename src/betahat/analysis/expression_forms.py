"""Algebraic properties of a formula's expressions, read from their syntax trees."""

import ast
import math
import numbers
from collections.abc import Mapping
from typing import Any

from betahat.data.formula.expressions import (
    get_lag_periods,
    get_syntax_tree,
    split_call,
    unparse_expression,
)
from betahat.data.formula.parser import Term

type CallerObjects = Mapping[str, Any]  # the caller's functions and constants

_AFFINE_FUNCTIONS = frozenset({"I", "center", "scale", "standardize"})
_STATISTICS = frozenset(
    "mean std var median min max sum average nanmean nanstd nanvar nanmedian nanmin nanmax".split()
)
_OPERATOR_UFUNCS = {"power": ast.Pow(), "multiply": ast.Mult(), "divide": ast.Div()}


def get_constant(node: ast.expr, caller_objects: CallerObjects) -> float | None:
    """Return the value of a literal or named number, or None for any other expression."""
    value: Any = None
    match node:
        case ast.Constant():
            value = node.value
        case ast.Name():
            value = caller_objects.get(node.id)
        case ast.Attribute(ast.Name("np" | "numpy" | "math"), "e" | "pi"):
            value = getattr(math, node.attr)
    return float(value) if isinstance(value, numbers.Real) else None


def find_variables(node: ast.AST, caller_objects: CallerObjects) -> set[str]:
    """Return the columns that an expression reads, excluding the `by` keys of its lags."""
    return {name for name, _ in find_lagged_variables(node, caller_objects)}


def find_lagged_variables(node: ast.AST, caller_objects: CallerObjects) -> set[tuple[str, float]]:
    """Return the (column, lag) pairs that an expression reads. An unknown lag is infinite."""
    match node:
        case ast.Name() if node.id not in caller_objects and node.id != "np":
            return {(unparse_expression(node).strip("`"), 0)}
        case ast.Call(ast.Name("lag" | "diff" as function), [operand, *_]):
            periods = get_lag_periods(node, dict(caller_objects))
            operand_lags = find_lagged_variables(operand, caller_objects)
            shift = math.inf if periods is None else periods
            shifted_lags = {(name, lag + shift) for name, lag in operand_lags}
            return shifted_lags | operand_lags if function == "diff" else shifted_lags
        case ast.Call(ast.Name()):
            children: list[ast.AST] = [*node.args, *node.keywords]
        case _:
            children = list(ast.iter_child_nodes(node))
    return {pair for child in children for pair in find_lagged_variables(child, caller_objects)}


def compute_term_degree(term: Term, caller_objects: CallerObjects) -> float:
    """Return a term's degree as a polynomial in its variables, or infinity if it is not one."""
    return sum(_compute_degree(get_syntax_tree(factor), caller_objects) for factor in term.factors)


def _compute_degree(node: ast.expr, caller_objects: CallerObjects) -> float:
    if not find_variables(node, caller_objects):
        return 0
    function, arguments = split_call(node)
    match node:
        case ast.Name():
            return 1
        case ast.UnaryOp(ast.USub() | ast.UAdd(), operand):
            return _compute_degree(operand, caller_objects)
        case ast.BinOp(left, ast.Add() | ast.Sub(), right):
            return max(
                _compute_degree(left, caller_objects), _compute_degree(right, caller_objects)
            )
        case ast.BinOp(left, ast.Mult(), right):
            return _compute_degree(left, caller_objects) + _compute_degree(right, caller_objects)
        case ast.BinOp(left, ast.Div(), right) if _compute_degree(right, caller_objects) == 0:
            return _compute_degree(left, caller_objects)
        case ast.BinOp(left, ast.Pow(), right):
            exponent = get_constant(right, caller_objects)
            if exponent and exponent > 0 and exponent.is_integer():
                return exponent * _compute_degree(left, caller_objects)
        case ast.Call() if (
            function.rpartition(".")[2] in _STATISTICS and function not in caller_objects
        ):
            return 0
        case ast.Call(args=[operand, *_]) if function in _AFFINE_FUNCTIONS:
            return _compute_degree(operand, caller_objects)
        case ast.Call(args=[operand]) if function == "square":
            return 2 * _compute_degree(operand, caller_objects)
        case ast.Call(args=[left, right]) if function in _OPERATOR_UFUNCS:
            return _compute_degree(
                ast.BinOp(left, _OPERATOR_UFUNCS[function], right), caller_objects
            )
        case ast.Call(args=[operand, *_]) if function == "poly":
            degrees = [
                *arguments[1:2],
                *(keyword.value for keyword in node.keywords if keyword.arg == "degree"),
            ]
            power = ast.BinOp(operand, ast.Pow(), degrees[0] if degrees else ast.Constant(1))
            return _compute_degree(power, caller_objects)
    return math.inf


def is_untransformed(node: ast.expr, caller_objects: CallerObjects) -> bool:
    """Whether an expression is a multiple of one column, or arithmetic on several, as in y / n."""
    has_several_variables = len(find_variables(node, caller_objects)) > 1
    match node:
        case ast.Name():
            return True
        case ast.UnaryOp(ast.USub() | ast.UAdd(), operand):
            return is_untransformed(operand, caller_objects)
        case ast.Call(ast.Name("I" | "lag"), [operand, *_]):
            return is_untransformed(operand, caller_objects)
        case ast.BinOp(left, ast.Mult() | ast.Div(), right) if (
            _compute_degree(right, caller_objects) == 0
        ):
            return is_untransformed(left, caller_objects)
        case ast.BinOp(left, ast.Mult(), right) if _compute_degree(left, caller_objects) == 0:
            return is_untransformed(right, caller_objects)
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div(), right) if (
            has_several_variables
        ):
            return all(
                find_variables(operand, caller_objects)
                and is_untransformed(operand, caller_objects)
                for operand in (left, right)
            )
    return False
