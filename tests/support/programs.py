"""Random programs over zeros, ones and ordinary tensors, with views, writes and gradients.

A program runs with any of the namespaces below, and must do the same in each.
"""

from typing import NamedTuple

import torch

import tilewise
from helpers import DEVICE

SHAPES = [(3, 3), (3, 3), (3,), (3, 1), (2, 3, 3), ()]


class Dense:
    zeros, ones, zeros_like, ones_like = torch.zeros, torch.ones, torch.zeros_like, torch.ones_like
    add, multiply = torch.add, torch.mul


class LazyOperators(Dense):
    zeros, ones, zeros_like, ones_like = tilewise.zeros, tilewise.ones, tilewise.zeros_like, tilewise.ones_like


class LazyFunctions(LazyOperators):
    add, multiply = tilewise.add, tilewise.multiply


# Each takes the namespace, two earlier values and a shape, and returns a value.
MAKERS = [
    lambda n, a, b, shape: n.zeros(shape, device=DEVICE),
    lambda n, a, b, shape: n.ones(shape, device=DEVICE),
    lambda n, a, b, shape: n.zeros_like(a),
    lambda n, a, b, shape: n.ones_like(a, dtype=torch.float64),
]
ARITHMETIC = [
    lambda n, a, b, shape: n.add(a, b),
    lambda n, a, b, shape: n.multiply(a, b),
    lambda n, a, b, shape: n.add(a, b, alpha=-2),
    lambda n, a, b, shape: n.add(n.multiply(a, 0.5), b),
]
VIEWS = [
    lambda n, a, b, shape: a.transpose(0, -1),
    lambda n, a, b, shape: a[1],
    lambda n, a, b, shape: a[..., 1:2],
    lambda n, a, b, shape: a.unbind(-1)[0],
    lambda n, a, b, shape: a.reshape(1, *a.shape),
]
OTHERS = [
    lambda n, a, b, shape: a.sin(),
    lambda n, a, b, shape: a.sum(0),
    lambda n, a, b, shape: a.clone(),
    lambda n, a, b, shape: a.float(),
]
WRITES = [
    lambda n, a, b, shape: a.add_(b),
    lambda n, a, b, shape: a.mul_(b),
    lambda n, a, b, shape: a.copy_(b),
    lambda n, a, b, shape: a[0].add_(2),
]
EAGER_ONLY = [
    lambda n, a, b, shape: a.unsqueeze_(0),
    lambda n, a, b, shape: a.detach(),
    lambda n, a, b, shape: torch.tensor(a.tolist(), dtype=a.dtype, device=DEVICE),
]


class Program(NamedTuple):
    steps: list

    def inputs(self, grad):
        return [torch.randn(shape, device=DEVICE).requires_grad_(grad) for shape in ((3, 3), (3,))]

    def run(self, namespace, inputs):
        """Every value that the program makes."""
        values = list(inputs)
        for step, i, j, shape in self.steps:
            values.append(step(namespace, values[i], values[j], shape))
        return values[len(inputs) :]


def random_program(rng, length, traceable=False):
    """A program that PyTorch can run and differentiate. It grows by trying each step on dense tensors."""
    choices = MAKERS * 2 + ARITHMETIC * 3 + VIEWS + OTHERS + WRITES + ([] if traceable else EAGER_ONLY)
    program = Program([])
    while len(program.steps) < length:
        count = len(program.steps) + 2
        step = (rng.choice(choices), rng.randrange(count), rng.randrange(count), rng.choice(SHAPES))
        longer = Program([*program.steps, step])
        if _is_valid(longer):
            program = longer
    return program


def _is_valid(program):
    try:
        inputs = [x.clone() for x in program.inputs(grad=True)]
        values = [*inputs, *program.run(Dense, inputs)]
        step, i, j, _ = program.steps[-1]
        if step in WRITES[:3] and values[i].untyped_storage().data_ptr() == values[j].untyped_storage().data_ptr():
            return False  # PyTorch leaves a write that overlaps its source undefined
        sum(y.sum() for y in values if y.requires_grad).backward()
    except (RuntimeError, IndexError):
        return False
    return True
