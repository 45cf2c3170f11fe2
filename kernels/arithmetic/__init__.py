"""Add and multiply, with PyTorch's broadcasting and type promotion."""
