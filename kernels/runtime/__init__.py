"""Everything between a launcher and the device. Only this package touches Triton's private API."""

from tilewise.kernels.runtime.dispatch import FLOATS, uses_kernels
from tilewise.kernels.runtime.launch import Launch, Tiles, launch, recording
from tilewise.kernels.runtime.offline import compiling_for
from tilewise.kernels.runtime.replay import replayed
from tilewise.kernels.runtime.settings import INTERPRETING, pinned, pins
from tilewise.kernels.runtime.target import H100, TARGETS, Target, target_of, use_target
from tilewise.kernels.runtime.workspace import Workspace

__all__ = [
    "FLOATS",
    "H100",
    "INTERPRETING",
    "TARGETS",
    "Launch",
    "Target",
    "Tiles",
    "Workspace",
    "compiling_for",
    "launch",
    "pinned",
    "pins",
    "recording",
    "replayed",
    "target_of",
    "use_target",
    "uses_kernels",
]
