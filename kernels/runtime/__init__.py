"""Everything between a launcher and the device. Only this package names private API of Triton or PyTorch."""

from tilewise.kernels.runtime import ahead, intercept
from tilewise.kernels.runtime.dispatch import FLOATS, uses_kernels
from tilewise.kernels.runtime.launch import Launch, Tiles, launch, recording
from tilewise.kernels.runtime.offline import compiling_for
from tilewise.kernels.runtime.precision import allowing_tf32, bf16_slices_allowed, tf32_allowed
from tilewise.kernels.runtime.replay import Replayed, replayed
from tilewise.kernels.runtime.settings import INTERPRETING, disabled, pinnable, pinned, pins
from tilewise.kernels.runtime.target import H100, TARGETS, Target, target_of, use_target
from tilewise.kernels.runtime.variable import Number, Variable
from tilewise.kernels.runtime.workspace import Workspace

intercept.install()
ahead.explain_waiting()

__all__ = [
    "FLOATS",
    "H100",
    "INTERPRETING",
    "TARGETS",
    "Launch",
    "Number",
    "Replayed",
    "Target",
    "Tiles",
    "Variable",
    "Workspace",
    "allowing_tf32",
    "bf16_slices_allowed",
    "compiling_for",
    "disabled",
    "launch",
    "pinnable",
    "pinned",
    "pins",
    "recording",
    "replayed",
    "target_of",
    "tf32_allowed",
    "use_target",
    "uses_kernels",
]
