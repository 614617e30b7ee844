"""Conversion of user input to a Design: zero-copy column views, encoded keys and term names."""
