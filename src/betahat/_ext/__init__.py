"""Compiled modules, built from ext/."""
