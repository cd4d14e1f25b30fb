"""Fitting reading times."""
