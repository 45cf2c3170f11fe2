"""Measuring: plan the rows, compile ahead, check each provider against float64, and time it."""
