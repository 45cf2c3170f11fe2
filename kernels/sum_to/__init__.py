"""Summing over broadcast dimensions, in a fixed order: the gradient of a broadcast."""
