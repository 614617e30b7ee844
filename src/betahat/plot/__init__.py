"""Plots of fits, with matplotlib (`pip install "betahat[plot]"`).

Each function accepts `ax=`, and returns the Axes that it drew on, or an array of Axes. Above 5,000
rows, a scatter plot becomes a density plot on a log scale, which keeps single outliers visible.
"""

from betahat.plot.coefficient_plots import coefficients, rolling
from betahat.plot.residual_plots import autocorrelation, residuals
from betahat.plot.response_plots import added_variable, curve, forecast

__all__ = [
    "added_variable",
    "autocorrelation",
    "coefficients",
    "curve",
    "forecast",
    "residuals",
    "rolling",
]
