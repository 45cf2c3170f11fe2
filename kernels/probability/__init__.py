"""Softmax, log-softmax and cross-entropy, at any width."""
