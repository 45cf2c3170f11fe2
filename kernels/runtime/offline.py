"""Compile kernels for a card that is not there, and read the machine code."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from tilewise.kernels.runtime.launch import Launch, recording, variant_of
from tilewise.kernels.runtime.settings import INTERPRETING, changed
from tilewise.kernels.runtime.target import Target


class StandInDriver:
    """As much of a driver as Triton needs to compile."""

    def __init__(self, target: Target) -> None:
        self.target = target

    def get_current_target(self) -> GPUTarget:
        if self.target.capability:
            return GPUTarget("cuda", self.target.capability, 32)
        return GPUTarget("hip", self.target.name, 64)

    def get_current_device(self) -> str:
        return self.target.name  # Triton caches kernels by device

    def get_current_stream(self, device: Any) -> int:
        return 0


@contextmanager
def using_driver(stand_in: Any) -> Iterator[None]:
    driver = triton.runtime.driver
    before = driver._active
    driver.set_active(stand_in)
    try:
        yield
    finally:
        driver.set_active(before)


@contextmanager
def compiling_for(target: Target) -> Iterator[list[Launch]]:
    """Inside the block, operators take meta tensors to our kernels, and launches are collected but not run.

    Hand the launches to `variant` and `build`.
    """
    with changed(target=target, offline=True), recording() as launches:
        yield launches


def variant(call: Launch, target: Target) -> tuple[Any, ...]:
    """A key that is equal for launches which compile to the same code. It compiles nothing."""
    with _compiler(target):
        return variant_of(call, target.name)


def build(call: Launch, target: Target) -> Any:
    """Compile one launch as a real one would be, and return Triton's compiled kernel."""
    with _compiler(target):
        return call.kernel.warmup(*call.triton_arguments(), grid=call.grid, **call.options)


class MachineCode(NamedTuple):
    """What the compiler made of one launch."""

    registers: int  # a thread
    spilled_bytes: int
    shared_memory: int  # bytes
    tensor_instruction: str | None  # HGMMA, HMMA, UTCHMMA, DMMA, v_mfma
    loads: str  # "TMA", or the widest global load, such as "128-bit"
    stages: int  # depth of the load pipeline; 1 is none
    serialised: bool  # ptxas warning C7515 or its kin: the tensor-core instructions wait for each other
    multiplies: bool  # whether the kernel holds a matrix product
    assembly: str


def examine(call: Launch, target: Target) -> MachineCode:
    """Compile one launch and read its machine code."""
    compiled = build(call, target)
    buffers = re.findall(r"local_alloc +: \(\) -> !ttg.memdesc<(\d+)x\d+x\d+x", compiled.asm["ttgir"])
    stages = max(map(int, buffers), default=1)
    multiplies = "tt.dot" in compiled.asm["ttir"]
    if not target.capability:
        text = compiled.asm["amdgcn"]
        words = max(map(int, re.findall(r"(?:global|buffer)_load_dwordx(\d)", text)), default=1)
        registers, spills = (
            _number(r"\.vgpr_count: +(\d+)", text),
            _number(r"\.vgpr_spill_count: +(\d+)", text),
        )
        instruction = "v_mfma" if "v_mfma" in text else None
        loads = f"{32 * words}-bit"
        return MachineCode(
            registers, 4 * spills, compiled.metadata.shared, instruction, loads, stages, False, multiplies, text
        )

    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin]
        text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    found = re.search(r"\b(HGMMA|UTCHMMA|HMMA|DMMA)\b", text)
    widths = [_number(r"\.[US]?(\d+)\b", load) or 32 for load in re.findall(r"\bLDG(?:STS)?\.\S+", text)]
    # ptxas prints C7515 only to its log. Its effect is in the code: every product closes a group of its own,
    # although the PTX batches several.
    products = re.findall(r"\bHGMMA\b[^;]*", text)
    ptx = compiled.asm["ptx"]
    batched = ptx.count("wgmma.mma_async") > ptx.count("wgmma.commit_group")
    return MachineCode(
        registers=_number(r"REG:(\d+)", text),
        spilled_bytes=_number(r"STACK:(\d+)", text),
        shared_memory=compiled.metadata.shared,
        tensor_instruction=found[1] if found else None,
        loads="TMA" if "UTMALDG" in text else f"{max(widths, default=0)}-bit",
        stages=stages,
        serialised=batched and all("gsb0" in product for product in products),
        multiplies=multiplies,
        assembly=text,
    )


@contextmanager
def _compiler(target: Target) -> Iterator[None]:
    if INTERPRETING:
        raise RuntimeError("kernels cannot be compiled while TRITON_INTERPRET is set: use a process without it")
    with using_driver(StandInDriver(target)):
        yield


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    return int(found[1]) if found else 0
