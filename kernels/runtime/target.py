"""What a tile choice may know about the card."""

from contextlib import AbstractContextManager
from functools import cache
from typing import NamedTuple

import torch
import triton

from tilewise.kernels.runtime.settings import INTERPRETING, changed, settings


class Target(NamedTuple):
    name: str  # sm_90, gfx942
    sm_count: int  # streaming multiprocessors, or compute units
    shared_memory: int  # the most bytes that one program may use

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability times ten, and 0 for other makers."""
        return int(self.name[3:]) if self.name.startswith("sm_") else 0

    @property
    def has_tma(self) -> bool:
        """Whether there is a tensor memory accelerator, and room for the deep pipelines that it feeds."""
        return self.capability >= 90 and self.shared_memory >= 227 * 1024

    @property
    def has_tensor_cores(self) -> bool:
        """Whether Triton uses them. It does not below sm_80."""
        return not 0 < self.capability < 80

    @property
    def has_fast_tensor_cores(self) -> bool:
        """Whether six 16-bit products beat one in float32.

        Data-centre cards run 16-bit products about 15 times as fast as float32; desktop cards 2 to 4 times.
        """
        return self.capability == 80 or self.has_tma


H100 = Target("sm_90", 132, 232_448)
TARGETS = {
    target.name: target
    for target in (
        Target("sm_75", 40, 65_536),
        Target("sm_80", 108, 166_912),
        Target("sm_86", 82, 101_376),
        Target("sm_89", 128, 101_376),
        H100,
        Target("sm_100", 148, 232_448),
        Target("sm_120", 170, 101_376),
        Target("gfx942", 304, 65_536),
    )
}


def target_of(tensor: torch.Tensor) -> Target:
    """The target that tiles are chosen for. The interpreter chooses as an H100 would."""
    if settings.target is not None:
        return settings.target
    return H100 if INTERPRETING else _device_target(tensor.get_device())


def use_target(target: Target) -> AbstractContextManager[None]:
    """Choose tiles for `target`. With few SMs, small problems take the paths of large ones."""
    return changed(target=target)


@cache
def _device_target(index: int) -> Target:
    driver = triton.runtime.driver.active
    with torch.cuda.device(index):
        arch = driver.get_current_target().arch
    properties = driver.utils.get_device_properties(index)
    name = f"sm_{arch}" if isinstance(arch, int) else arch
    return Target(name, properties["multiprocessor_count"], properties["max_shared_mem"])
