"""Softmax and log-softmax, along any dimension and at any width."""
