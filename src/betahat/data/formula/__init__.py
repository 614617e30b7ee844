"""Convert formula text and a table to the columns of a design.

A formula is a sum of terms, a term is a product of factors, and a factor is a column name or a
Python expression. The stages, in order:

1. Parse. `parser` converts the text to terms. `operator_checks` rejects arithmetic that the
   formula grammar would misinterpret, such as `x**2` outside `I()`. `lag_lists` expands
   `lag(x, [1, 2])` to one term for each lag.
2. Compile. `expressions` compiles each factor's expression and lists the names that it uses.
   `rewriter` replaces its variables, calls and comparisons with calls to a `FormulaEvaluator`.
3. Evaluate. `evaluator` runs each factor on a table, and returns numeric columns or category
   codes. It delegates:
   - Names to `column_reader` (table columns) and `namespace` (other objects).
   - Operators to `comparisons`, `temporal` (dates) and `wide_integers` (integers above 2^53).
   - Calls to `call_evaluator`, which uses `functions` (built-ins, missing-value propagation),
     `transforms` (`scale`, `poly`, splines), `elementwise_check` (whether a call depends on other
     rows), and `groups` and `reductions` (evaluation within the groups of `ols_by`).
4. Expand. `contrasts` codes each categorical factor, and `model_matrix` multiplies the factors
   of each term into named columns. `streaming_schema` does so for chunked data, whose levels are
   known only after the last chunk.

Evaluation on training data fills in a `state.TransformState` with means, knots, levels and the
caller's objects. Prediction repeats stages 3 and 4 with that state.
"""
