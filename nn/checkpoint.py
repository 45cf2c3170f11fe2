"""Loading a plain layer's keys into an `Activated` with `torch.distributed.checkpoint`.

`Activated` renames such keys itself in `load_state_dict`, but a distributed load matches them before any module sees
them. Nor can `Activated` write the plain keys, since an optimiser's state is stored under the parameters' real paths.
"""

import io
from collections.abc import Collection
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, Metadata, ReadItem


class PlainKeysPlanner(DefaultLoadPlanner):
    """Reads `0.layer.weight` from `0.weight`, where version 0.1.0 stored it, and likewise its optimiser state."""

    def set_up_planner(
        self, state_dict: dict[str, Any], metadata: Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        super().set_up_planner(state_dict, metadata, is_coordinator)
        stored = _stored_names(self.state_dict, metadata.state_dict_metadata if metadata else ())
        self.state_dict = {stored[key]: value for key, value in self.state_dict.items()}
        self.mappings = {stored[key]: path for key, path in self.mappings.items()}

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        key = read_item.dest_index.fqn
        wanted = self.state_dict[key]
        if "param_groups." in key and isinstance(wanted, list) and all(isinstance(name, str) for name in wanted):
            names = torch.load(value)  # of the group's parameters
            today = {old: new for new, old in _stored_names(wanted, set(names)).items()}
            value = io.BytesIO()
            torch.save([today.get(name, name) for name in names], value)
            value.seek(0)
        super().load_bytes(read_item, value)


def _stored_names(wanted: Collection[str], stored: Collection[str]) -> dict[str, str]:
    """For each wanted name, itself, or else the stored one that lacks a `layer` and that nothing else wants."""
    names = {name: name for name in wanted}
    for name in wanted:
        parts = name.split(".")
        for index in (index for index, part in enumerate(parts) if part == "layer"):
            plain = ".".join(parts[:index] + parts[index + 1 :])
            if name not in stored and plain in stored and plain not in names:
                names[name] = plain
    return names
