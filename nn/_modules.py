"""Public names, gathered by the package."""
