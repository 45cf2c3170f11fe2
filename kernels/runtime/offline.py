"""Compile kernels for a card that is not there, and read the machine code."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from tilewise.kernels.runtime import wgmma
from tilewise.kernels.runtime.launch import Launch, recording
from tilewise.kernels.runtime.patching import assigned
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


def using_driver(stand_in: StandInDriver) -> AbstractContextManager[None]:
    if INTERPRETING:
        raise RuntimeError("kernels cannot be compiled while TRITON_INTERPRET is set: use a process without it")
    return assigned(triton.runtime.driver, "_active", stand_in)


@contextmanager
def compiling_for(target: Target) -> Iterator[list[Launch]]:
    """Inside the block, operators take meta tensors to our kernels, and launches are collected but not run.

    Hand the launches to `variant` and `build`.
    """
    with changed(target=target, offline=True), recording() as launches:
        yield launches


def variant(call: Launch, target: Target) -> tuple[Any, ...]:
    """A key that is equal for launches which compile to the same code. It compiles nothing.

    Triton's own binder supplies it, so it covers whatever this version specialises on.
    """
    with using_driver(StandInDriver(target)):
        binder = call.kernel.device_caches[target.name][-1]
        _, specialisation, _ = binder(*call.triton_arguments())
    return (call.kernel, *specialisation, *call.options.values())


def build(call: Launch, target: Target) -> Any:
    """Compile one launch as a real one would be, and return Triton's compiled kernel."""
    with using_driver(StandInDriver(target)):
        return call.kernel.warmup(*call.triton_arguments(), grid=call.grid, **call.options)


class MachineCode(NamedTuple):
    """What the compiler made of one launch."""

    registers: int  # of each thread
    spilled_bytes: int
    shared_memory: int  # bytes
    tensor_instruction: str | None  # HGMMA, HMMA, UTCHMMA, DMMA, v_mfma
    loads: str  # "TMA", or the widest global load, such as "128-bit"
    stages: int  # depth of the load pipeline; 1 is none
    serialised: bool  # ptxas warning C7515 or its kin: the tensor-core instructions wait for each other
    multiplies: bool  # whether the kernel holds a matrix product
    assembly: str
    races: bool = False  # whether it overwrites registers that a `wgmma` may still be reading


# A PTX instruction, and the machine instruction that it becomes.
_TENSOR_INSTRUCTIONS = {
    r"wgmma\.mma_async": "HGMMA",
    r"tcgen05\.mma": "UTCHMMA",
    r"mma\.sync\S+\.f64": "DMMA",
    r"mma\.sync": "HMMA",
}


def examine(call: Launch, target: Target, disassemble: bool = True) -> MachineCode:
    """Compile one launch and read its machine code. Disassembling, for `assembly`, takes half a second more."""
    compiled = build(call, target)
    # A pipeline is a ring of tiles in shared memory, which the loop indexes. A lone tile of rank 3 is not.
    rings = re.findall(r"memdesc_index .* : !ttg.memdesc<(\d+)x\d+x\d+x.*#smem", compiled.asm["ttgir"])
    common = {
        "shared_memory": compiled.metadata.shared,
        "stages": max(map(int, rings), default=1),
        "multiplies": "tt.dot" in compiled.asm["ttir"],
    }
    if not target.capability:
        text = compiled.asm["amdgcn"]
        words = max(map(int, re.findall(r"(?:global|buffer)_load_dwordx(\d)", text)), default=1)
        return MachineCode(
            registers=_number(r"\.vgpr_count: +(\d+)", text),
            spilled_bytes=4 * _number(r"\.vgpr_spill_count: +(\d+)", text),
            tensor_instruction="v_mfma" if "v_mfma" in text else None,
            loads=f"{32 * words}-bit",
            serialised=False,
            assembly=text,
            **common,
        )

    from triton.backends.nvidia.compiler import get_ptxas  # builds for other makers may lack it

    ptx = compiled.asm["ptx"]
    instruction = next((name for pattern, name in _TENSOR_INSTRUCTIONS.items() if re.search(pattern, ptx)), None)
    disassemble = disassemble or wgmma.takes_registers(ptx)
    parts = ("-res-usage", "-sass") if disassemble else ("-res-usage",)
    text = _read_with(triton.knobs.nvidia.cuobjdump, compiled.asm["cubin"], *parts)
    # A stack frame can be left over from an array that ptxas kept in registers. Only stores to it are spills.
    frame = _number(r"STACK:(\d+)", text)
    if frame and not disassemble:
        text += _read_with(triton.knobs.nvidia.cuobjdump, compiled.asm["cubin"], "-sass")
    # Triton drops ptxas's warnings, so it is asked again.
    options = ("-v", "--gpu-name=sm_90a", "-o", "again.cubin")
    log = _read_with(get_ptxas(target.capability), ptx.encode(), *options) if instruction == "HGMMA" else ""
    return MachineCode(
        registers=_number(r"REG:(\d+)", text),
        spilled_bytes=frame if re.search(r"\bSTL\b", text) else 0,
        tensor_instruction=instruction,
        loads=_widest_load(ptx),
        serialised="instructions are serialized" in log,
        assembly=text,
        races=bool(wgmma.racing_writes(text)),
        **common,
    )


def listings(call: Launch, target: Target) -> dict[str, str]:
    """Each stage of one launch's compilation, by its usual suffix: Triton's IRs, LLVM's, and PTX and SASS or AMDGCN."""
    stages = build(call, target).asm
    texts = {name: stages[name] for name in ("ttir", "ttgir", "llir", "ptx", "amdgcn") if name in stages}
    if target.capability:
        texts["sass"] = _read_with(triton.knobs.nvidia.cuobjdump, stages["cubin"], "-sass")
    return texts


def _widest_load(ptx: str) -> str:
    if re.search(r"cp\.async\.bulk\.tensor\.\dd\.shared", ptx):
        return "TMA"
    loads = re.findall(r"ld\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global[^,]*,[^,]*, *(\w+)", ptx)
    widths = [int(count or 1) * int(bits) for count, bits in loads] + [8 * int(size, 0) for size in copies]
    return f"{max(widths, default=0)}-bit"


def _read_with(tool: Any, code: bytes, *options: str) -> str:
    """What one of the NVIDIA tools that ship with Triton prints about `code`."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel").write_bytes(code)
        done = subprocess.run([tool.path, *options, "kernel"], cwd=folder, check=True, capture_output=True, text=True)
    return done.stdout + done.stderr


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    return int(found[1]) if found else 0
