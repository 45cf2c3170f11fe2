"""Cross-entropy, with class indices or probabilities as the target."""
