"""A linear layer and its cross-entropy, a chunk of the logits at a time."""
