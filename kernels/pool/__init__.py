"""Max, average and adaptive average pooling in two dimensions."""
