"""Skipping the zero rows of a gradient."""
