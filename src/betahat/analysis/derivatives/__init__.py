"""Derivatives of formula terms with respect to their variables."""
