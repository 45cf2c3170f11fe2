"""A trace's readings as code, for the function that tells whether a chain may be replayed."""

from collections.abc import Sequence
from types import MethodType

import torch

from tilewise.kernels.runtime.source import Code, Source
from tilewise.nn.convert.readings import Reading


def conditions_of(
    readings: Sequence[Reading], found: Sequence[object], source: Source, roots: Sequence[str]
) -> list[str] | None:
    """None if it reads a layer that is no child, or a tensor that is no layer's. `roots` name the first of `found`."""
    names, conditions = list(roots), []
    owners = {reading.owner for reading in readings}
    for index, reading in enumerate(readings, len(roots)):
        value, owner, name = found[index], found[reading.owner], names[reading.owner]
        if reading.is_child:
            names.append(f"{name}._modules[{reading.key!r}]")
            continue
        names.append(source.call(reading.fetch, Code(name), reading.key))
        if isinstance(value, torch.nn.Module | torch.Tensor):
            if not (isinstance(owner, torch.nn.Module) and reading.key in (*owner._parameters, *owner._buffers)):
                return None
        elif reading.exact and not reading.is_structure:
            conditions.append(f"type(x := {names[-1]}) is {source.constant(reading.kind)}")
            conditions.append(f"x == {source.constant(value)}")
        elif callable(value) and not isinstance(value, MethodType):
            conditions.append(f"{names[-1]} is {source.constant(value)}")
        elif not (reading.is_structure or index in owners):  # the code may have asked whether it is None
            conditions.append(f"type({names[-1]}) is {source.constant(reading.kind)}")
    return conditions
