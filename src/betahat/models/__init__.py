"""The public estimators. Each validates its arguments, calls the engine and wraps the result."""
