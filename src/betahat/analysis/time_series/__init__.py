"""Forecasts and dynamic multipliers."""
