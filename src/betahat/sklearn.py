"""A scikit-learn regressor (`pip install "betahat[sklearn]"`)."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from betahat.cov import Cov
from betahat.data.arguments import get_column_name
from betahat.data.columns import Floats
from betahat.data.design_builder import build_model_data
from betahat.data.inputs import ModelInputs
from betahat.engine.row_source import InMemoryRows
from betahat.engine.solver import solve_least_squares
from betahat.models.aliasing import warn_if_aliased
from betahat.results.fit import Fit
from betahat.results.state import LeastSquaresState


class LinearRegression(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Least squares for one response, with betahat's accuracy and inference.

    Args:
        fit_intercept: Whether the model has an intercept.
        cov: The covariance of `fit_`, as in `ols`.

    Attributes:
        coef_: The slopes. That of an aliased column is 0, with a warning.
        intercept_: The intercept, or 0.
        fit_: The `betahat.Fit`, for standard errors, tests and `summary()`.
    """

    def __init__(self, fit_intercept: bool = True, cov: Cov = "classical") -> None:
        self.fit_intercept = fit_intercept
        self.cov = cov

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model, and return it.

        Args:
            X: The regressors, with the shape (n_samples, n_features).
            y: The response, with the shape (n_samples,).
            sample_weight: Precision weights: a number, or one for each sample.
        """
        response = get_column_name(y) or "y"
        X, y = validate_data(self, X, y, y_numeric=True)
        if isinstance(sample_weight, int | float):
            sample_weight = np.full(len(y), sample_weight)
        weights = None if sample_weight is None else np.asarray(sample_weight)
        inputs = ModelInputs(y=y, X=X, intercept=self.fit_intercept, weights=weights, cov=self.cov)
        data = build_model_data(inputs)
        spec = data.design.spec._replace(response=response)
        if hasattr(self, "feature_names_in_"):
            names = tuple(self.feature_names_in_)
            spec = spec._replace(regressors=names, has_named_regressors=True)
        rows = InMemoryRows.from_data(data._replace(design=data.design._replace(spec=spec)))
        solution = solve_least_squares(rows, missing="raise", allow_underdetermined=True)
        warn_if_aliased(spec, solution)
        self.fit_ = Fit(LeastSquaresState(spec, solution, rows).with_covariance(self.cov, rows))
        params = np.nan_to_num(self.fit_.params)
        self.intercept_ = float(params[0]) if self.fit_intercept else 0.0
        self.coef_ = params[int(self.fit_intercept) :]
        return self

    def predict(self, X: Any) -> Floats:
        """Return X @ coef_ + intercept_.

        Args:
            X: The regressors, with the columns that were fitted.
        """
        check_is_fitted(self)
        return np.asarray(validate_data(self, X, reset=False) @ self.coef_ + self.intercept_)
