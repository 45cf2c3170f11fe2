"""The base class of Tilewise's layers and containers."""

import torch


class Module(torch.nn.Module):
    """A `torch.nn.Module`, so that the two mix freely."""
