"""Layers that compute nothing. They return their input, or a reshaping of it."""

import torch

from tilewise.nn.module import Module


class Identity(Module, torch.nn.Identity):
    pass


class Flatten(Module, torch.nn.Flatten):
    pass


class Unflatten(Module, torch.nn.Unflatten):
    pass
