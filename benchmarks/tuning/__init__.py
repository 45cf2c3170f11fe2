"""Searching for the fastest tiles: watch which launchers run, then race their alternatives on tensors of our own."""
