"""A change of dtype."""
