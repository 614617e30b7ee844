"""Residual tests, and measures of influence and collinearity."""
