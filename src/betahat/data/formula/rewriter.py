"""Rewrite an expression's syntax tree to call the methods of a FormulaEvaluator.

With `e` for the evaluator, `log(x)` becomes
`e.evaluate_call(1, e.load_function("log"), e.load_variable("x"))`. Method names are strings here,
so type checkers and refactoring tools do not see them.
"""

import ast

# The global variable that is bound to the FormulaEvaluator while an expression runs.
EVALUATOR_NAME = "_betahat_evaluator"
BASIS_FUNCTIONS = ("poly", "bs", "cr", "cs", "cc")

_COMPARISON_OPERATIONS: dict[type, str] = {
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Is: "equal",
    ast.IsNot: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
    ast.In: "in",
    ast.NotIn: "not in",
}
_LOGICAL_OPERATIONS: dict[type, str] = {
    ast.Invert: "logical_not",
    ast.Not: "logical_not",
    ast.BitAnd: "logical_and",
    ast.And: "logical_and",
    ast.BitOr: "logical_or",
    ast.Or: "logical_or",
}
# Maps each NumPy function that is equivalent to a comparison operator to its operation.
NUMPY_COMPARISONS = {"np.isin": "in"} | {
    f"np.{name}": name
    for name in _COMPARISON_OPERATIONS.values()
    if name.isidentifier() and name != "in"
}
# For each function, the index of the positional argument that is loaded as a Key.
_KEY_ARGUMENT_INDICES = {"C": 0, "lag": 2, "diff": 2}


class ExpressionRewriter(ast.NodeTransformer):
    """Rewrites one expression, and gives each call an index under which its state is stored.

    Args:
        names_by_identifier: The column or variable name of each identifier in the tree.
        contrast_nodes: The identifiers that name a contrast, as in `C(g, Sum)`.

    Attributes:
        basis_parameter_calls: The indices of the calls that compute a basis parameter, such as
            the knots of a spline.
    """

    def __init__(self, names_by_identifier: dict[str, str], contrast_nodes: list[ast.Name]) -> None:
        self.basis_parameter_calls: set[int] = set()
        self._names_by_identifier = names_by_identifier
        self._contrast_nodes = contrast_nodes
        self._call_count = 0
        self._loaded_names: list[str] = []

    def _build_method_call(self, method: str, *arguments: ast.expr | str | int) -> ast.Call:
        argument_nodes = [
            argument if isinstance(argument, ast.expr) else ast.Constant(argument)
            for argument in arguments
        ]
        return ast.Call(_build_method_reference(method), argument_nodes, keywords=[])

    def _build_indexed_call(self, method: str, *arguments: ast.expr | str) -> ast.Call:
        """Return a method call whose first argument is the next call index."""
        self._call_count += 1
        return self._build_method_call(method, self._call_count, *arguments)

    def _build_numpy_attribute(self, name: str) -> ast.Attribute:
        return ast.Attribute(self._build_method_call("load_function", "np"), name, ast.Load())

    def _build_numpy_call(self, name: str, *arguments: ast.expr) -> ast.Call:
        function = self._build_numpy_attribute(name)
        return self._build_indexed_call("evaluate_call", function, *map(self.visit, arguments))

    def _visit_key(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Name):
            return self._build_method_call("load_key", self._names_by_identifier[node.id])
        if isinstance(node, ast.List | ast.Tuple):
            return ast.List([self._visit_key(item) for item in node.elts], ast.Load())
        return self.visit(node)  # type: ignore[no-any-return]

    def _visit_argument(
        self, function_name: str, position: int | str | None, node: ast.expr
    ) -> ast.expr:
        """Rewrite one argument of a call. `position` is its index or its keyword."""
        key_index = _KEY_ARGUMENT_INDICES.get(function_name)
        if key_index is not None and position in ("by", key_index):
            return self._visit_key(node)
        first_call_index = self._call_count + 1
        result: ast.expr = self.visit(node)
        if function_name in BASIS_FUNCTIONS and position != 0:
            self.basis_parameter_calls.update(range(first_call_index, self._call_count + 1))
        return result

    def _visit_comparisons(self, operations: list[str], nodes: list[ast.expr]) -> ast.expr:
        """Rewrite a chain of comparisons, such as `a < b < c`, as their conjunction."""
        first_name_index = len(self._loaded_names)
        operands = [self.visit(node) for node in nodes]
        operand_names = self._loaded_names[first_name_index:]
        names_node = ast.Tuple([ast.Constant(name) for name in operand_names], ast.Load())
        comparison_calls = [
            self._build_indexed_call("evaluate_comparison", operation, names_node, left, right)
            for operation, left, right in zip(operations, operands, operands[1:], strict=False)
        ]
        if len(comparison_calls) == 1:
            return comparison_calls[0]
        return self._build_method_call("evaluate_logic", "logical_and", *comparison_calls)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node in self._contrast_nodes:
            return self._build_method_call("load_function", node.id)
        self._loaded_names.append(self._names_by_identifier[node.id])
        return self._build_method_call("load_variable", self._names_by_identifier[node.id])

    def visit_Call(self, node: ast.Call) -> ast.expr:
        name = ast.unparse(node.func)
        if name in NUMPY_COMPARISONS and len(node.args) == 2 and not node.keywords:
            return self._visit_comparisons([NUMPY_COMPARISONS[name]], node.args)
        if isinstance(node.func, ast.Name):
            function = self._build_method_call("load_function", name)
        else:
            function = self.visit(node.func)
        arguments = [
            self._visit_argument(name, index, argument) for index, argument in enumerate(node.args)
        ]
        call = self._build_indexed_call("evaluate_call", function, *arguments)
        call.keywords = [
            ast.keyword(keyword.arg, self._visit_argument(name, keyword.arg, keyword.value))
            for keyword in node.keywords
        ]
        return call

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        is_numpy = isinstance(node.value, ast.Name) and node.value.id == "np"
        if node.attr in ("size", "shape") and not is_numpy:  # They depend on all the rows.
            return self._build_numpy_call(node.attr, node.value)
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        operations = [_COMPARISON_OPERATIONS[type(operator)] for operator in node.ops]
        return self._visit_comparisons(operations, [node.left, *node.comparators])

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        if isinstance(node.op, ast.MatMult):
            return self._build_numpy_call("matmul", node.left, node.right)
        if isinstance(node.op, ast.Sub) and not (
            isinstance(node.left, ast.BinOp) or isinstance(node.right, ast.BinOp)
        ):  # Both operands may be integers above 2^53.
            return self._build_method_call(
                "subtract", self.visit(node.left), self.visit(node.right)
            )
        if not _is_logical_operation(node):
            return self.generic_visit(node)
        operands = self.visit(node.left), self.visit(node.right)
        return self._build_method_call(
            "evaluate_logic", _LOGICAL_OPERATIONS[type(node.op)], *operands
        )

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        operands = map(self.visit, node.values)
        return self._build_method_call(
            "evaluate_logic", _LOGICAL_OPERATIONS[type(node.op)], *operands
        )

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if not _is_logical_operation(node):
            return self.generic_visit(node)
        return self._build_method_call("evaluate_logic", "logical_not", self.visit(node.operand))

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        is_numpy = ast.unparse(node.value) in ("np.c_", "np.r_")
        is_mask = isinstance(node.slice, ast.Compare) or _is_logical_operation(node.slice)
        index = self.visit(node.slice)
        if is_mask and not is_numpy:  # Comparisons return floats, but a mask must be Boolean.
            index = ast.Compare(index, [ast.Eq()], [ast.Constant(1)])
        # np.s_[index] converts slice syntax to a value that can be passed as an argument.
        index = ast.Subscript(self._build_numpy_attribute("s_"), index, ast.Load())
        get_item = _build_method_reference("get_item")
        return self._build_indexed_call("evaluate_call", get_item, self.visit(node.value), index)


def _build_method_reference(method: str) -> ast.Attribute:
    return ast.Attribute(ast.Name(EVALUATOR_NAME, ast.Load()), method, ast.Load())


def _is_logical_operation(node: ast.expr) -> bool:
    return type(getattr(node, "op", None)) in _LOGICAL_OPERATIONS
