"""Filling Triton's cache on disk, so that a kernel's first launch finds all that it needs."""

import triton

from tilewise.kernels.runtime import offline
from tilewise.kernels.runtime.launch import Launch
from tilewise.kernels.runtime.target import Target


def prepare(call: Launch, target: Target) -> None:
    """Compile the kernel and its launcher, which for Triton 3.6 is a C file of its own.

    Once the GPU's driver is loaded, this needs no call of it, and so works in a forked process.
    """
    compiled = offline.build(call, target)
    triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)
