"""Dropout. The mask is a function of a seed and the element's index, so it is never stored."""
