"""Compile the kernels that the suites' full-size cases select, without a GPU, and judge the machine code."""

import math
import re
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import triton

from tilewise.benchmarks.declare import Case, Suite
from tilewise.benchmarks.report import terminal
from tilewise.benchmarks.report.results import BenchmarkError
from tilewise.benchmarks.report.text import Table
from tilewise.benchmarks.run.plan import in_turns, quick_sample
from tilewise.benchmarks.run.processes import Failure, in_parallel
from tilewise.benchmarks.run.supervisor import TIMEOUT
from tilewise.benchmarks.run.sweeps import reshaped
from tilewise.benchmarks.run.workload import run_ours
from tilewise.kernels.blocks.epilogue import EpilogueArguments
from tilewise.kernels.costs import tiling_of
from tilewise.kernels.runtime import Launch, Target, ahead, compiling_for, offline
from tilewise.kernels.runtime.offline import MachineCode

# Unmeasured thresholds, above which slow code is a fault.
_LARGE_MULTIPLIES = 2**28
_LARGE_INTENSITY = 32  # multiplies for each element moved
_LONG_MULTIPLIES = 2**33  # about 20 us on an H100

# Optional arguments of a kernel or of its epilogue, and what a variant's label calls them.
_EXTRAS = {
    "dropping": "dropout",
    "factor": "gate",
    "dfactor": "backward",
    "parts": "moments",
    "row_sums_ptr": "dbias",
    "cut_sums_ptr": "cut",
}


class Variant(NamedTuple):
    """A launch, and the case that made it."""

    call: Launch
    origin: str

    @property
    def dtype(self) -> str:
        return str(self.call.tensors[0].dtype).removeprefix("torch.")

    @property
    def tile(self) -> dict[str, object]:
        """The compile-time sizes and names. Flags, such as which operand is transposed, do not make a new tile."""
        constants = {p.name: self.call.arguments[p.name] for p in self.call.kernel.params if p.is_constexpr}
        sizes = {name: value for name, value in constants.items() if type(value) in (int, str, tuple)}
        return {**sizes, "warps": self.call.options["num_warps"], "stages": self.call.options["num_stages"]}

    @property
    def extras(self) -> list[str]:
        """What it does beside a product or a copy. Each has code of its own, which may spill where the others fit."""
        given = self.call.arguments
        epilogue = {name: getattr(given.get("epilogue"), name, None) for name in EpilogueArguments._fields}
        present = {name for name, value in (*given.items(), *epilogue.items()) if value is not None}
        words = [word for name, word in _EXTRAS.items() if name in present]
        words += ["slices"] if "partials" in present and "implicit" in self.call.name else []
        words += ["gather"] if {"a_desc", "a", "kept"} <= present else []
        return words + (["overlap"] if given.get("OVERLAP") else [])

    @property
    def label(self) -> str:
        return " ".join([*(f"{key.removeprefix('BLOCK_')}={value}" for key, value in self.tile.items()), *self.extras])

    @property
    def is_large(self) -> bool:
        """Whether, taken as a matrix product, it needs pipelined tensor cores to keep up with memory.

        Operands of M x K and K x N elements and a result of M x N give M N K as the root of their product.
        """
        if len(tensors := self.call.tensors) < 3:
            return False
        a, b, result = tensors[0], tensors[1], max(x.numel() for x in tensors[2:])
        if a.dim() == b.dim() == 2 and a.shape[1] == b.shape[0]:
            result = min(result, a.shape[0] * b.shape[1])  # a split reduction writes a stack of results
        multiplies = math.sqrt(a.numel() * b.numel() * result)
        return multiplies >= max(_LARGE_MULTIPLIES, _LARGE_INTENSITY * (a.numel() + b.numel() + result))

    @property
    def workload(self) -> tuple[int, ...]:
        """Ranks the launches that share a tile. The one with the most to do is the likeliest to show a fault."""
        functions = sum(hasattr(value, "fn") for value in self.call.arguments.values())
        return self.is_large, functions, len(self.call.tensors), sum(x.numel() for x in self.call.tensors)


class Finding(NamedTuple):
    code: MachineCode | None  # None if it did not compile
    faults: list[str]


def inspect(
    suites: Sequence[Suite],
    target: Target,
    *,
    everything: bool,
    quick: bool,
    kernel: str,
    sample: int | None,
    jobs: int,
    shapes: Sequence[str] = (),
    dump: Path | None = None,
) -> int:
    """Print a line for each variant. Returns the number of faults. The keywords are `tilewise inspect`'s options."""
    variants, faults = collect(suites, target, everything, quick, shapes)
    variants = [variant for variant in variants if kernel in variant.call.name]
    if not variants and not faults:
        raise BenchmarkError(f"no kernel's name holds {kernel!r}" if kernel else "no full-size case launches a kernel")
    if sample:  # the largest tiles are those that another card may have no room for
        variants.sort(key=lambda variant: -math.prod(max(n, 1) for n in variant.tile.values() if type(n) is int))
        variants = in_turns(variants, lambda variant: variant.call.name)[:sample]
    findings = dict(terminal.track(examine_all(variants, target, jobs), len(variants), "compiling"))
    rows = []
    for index, variant in enumerate(variants):
        (code, found), name = findings[index], variant.call.name.removesuffix("_kernel")
        figures = ["-"] * 6
        if code is not None:
            sizes = map(str, (code.registers, code.spilled_bytes, code.shared_memory))
            figures = [*sizes, code.tensor_instruction or "-", code.loads, str(code.stages)]
        rows.append([name, variant.dtype, variant.label, *figures, "FAULT" if found else "ok"])
        faults += [f"{name} {variant.dtype} {variant.label} ({variant.origin}): {fault}" for fault in found]
    headings = ["kernel", "dtype", "tile", "registers", "spills", "shared", "tensor cores", "loads", "depth", ""]
    terminal.show_table(Table(headings, rows, text_columns=3))
    for fault in faults:
        terminal.say(fault, "red")
    if dump is not None:
        write_code([variant for i, variant in enumerate(variants) if findings[i].code], target, dump)
        terminal.say(f"Code: {dump}")
    terminal.say(f"{target.name}, Triton {triton.__version__}. Variants compiled: {len(rows)}. Faults: {len(faults)}.")
    return len(faults)


def write_code(variants: Sequence[Variant], target: Target, folder: Path) -> None:
    """A file is named after its kernel, dtype, target and tile. Variants that share those are numbered."""
    folder.mkdir(parents=True, exist_ok=True)
    seen: Counter[str] = Counter()
    for variant in variants:
        stem = re.sub(r"[^\w=]+", "-", " ".join([variant.call.name, variant.dtype, target.name, variant.label]))[:200]
        seen[stem] += 1
        stem += f"-{seen[stem]}" if seen[stem] > 1 else ""
        for suffix, text in offline.listings(variant.call, target).items():
            (folder / f"{stem}.{suffix}").write_text(text, encoding="utf-8")


def collect(
    suites: Sequence[Suite], target: Target, everything: bool = False, quick: bool = False, shapes: Sequence[str] = ()
) -> tuple[list[Variant], list[str]]:
    """One variant for each kernel, dtype, tile and set of extras, or all; and the faults that need no compiler."""
    chosen: dict[Hashable, Variant] = {}
    failures = []
    for suite in suites:
        for case in _cases(suite, quick, shapes):
            origin = f"{suite.name}: {case.name}"
            try:
                with compiling_for(target) as launches:
                    run_ours(suite, case, "meta")
                for variant in (Variant(call, origin) for call in launches):
                    failures += [f"{origin}: {fault}" for fault in idleness_of(variant, target)]
                    key = (variant.call.kernel, variant.dtype, variant.label)
                    key = offline.variant(variant.call, target) if everything else key
                    if key not in chosen or variant.workload > chosen[key].workload:
                        chosen[key] = variant
            except Exception as error:
                failures.append(f"{origin}: {Failure.of(error).why}")
    return sorted(chosen.values(), key=lambda v: (v.call.name, v.dtype, str(v.tile))), list(dict.fromkeys(failures))


def _cases(suite: Suite, quick: bool, shapes: Sequence[str]) -> list[Case]:
    """A shape changes the first case, as it does for `bench`, and is compiled in each of the suite's dtypes."""
    reported = suite.cases_of("report")
    if shapes:
        bases = reported or suite.cases
        dtypes = dict.fromkeys(case.dtype for case in bases)
        return [reshaped(suite, bases[0], shape).with_(dtype=dtype) for shape in shapes for dtype in dtypes]
    if quick:
        return list(dict.fromkeys(case for case, _ in quick_sample(suite, reported)))
    return suite.cases_of("report", "tune")


def faults_of(code: MachineCode, target: Target, is_large: bool, stages_asked: int) -> list[str]:
    """Every target must have room for the tile. The tuned one, sm_90, must also get fast code without a race."""
    faults = {f"needs over {target.shared_memory} bytes of shared memory": code.shared_memory > target.shared_memory}
    if target.name == "sm_90":
        large_product = is_large and code.multiplies
        faults |= {
            "overwrites the registers of a wgmma in flight: try tl.dot(b.T, a.T)": code.races,
            f"spills {code.spilled_bytes} bytes": code.spilled_bytes > 0,
            "tensor-core instructions are serialised (C7515)": code.serialised,
            "a large product is off the tensor cores": large_product and not code.tensor_instruction,
            # Two stages are one buffer, which a kernel that is usually idle may ask for.
            "a large product is not pipelined": large_product and code.stages < 2 < stages_asked,
        }
    return [fault for fault, found in faults.items() if found]


def idleness_of(variant: Variant, target: Target) -> list[str]:
    """A long product must keep an H100's SMs busy. That depends on its sizes, and not on its machine code.

    It may leave a quarter of the SMs idle where filling them would cost traffic: if it is already split or takes
    several waves, or in float32, whose tiles have one width.
    """
    tiling = tiling_of(variant.call)
    if target.name != "sm_90" or tiling is None or tiling.multiplies < _LONG_MULTIPLIES or not variant.is_large:
        return []
    is_split = tiling.items > target.sm_count or variant.call.arguments.get("splits", 1) > 1
    idle = 1 - tiling.busy(target)
    if idle <= (0.25 if is_split or variant.call.name == "halves_matmul_kernel" else 0.15):
        return []
    return [f"{variant.call.name} leaves {idle:.0%} of the SMs idle: {tiling.items} tiles for {target.sm_count}"]


def examine_all(
    variants: Sequence[Variant],
    target: Target,
    jobs: int,
    *,
    to_launch: bool = False,
    timeout: float = TIMEOUT,
    deadline: float = math.inf,
) -> Iterator[tuple[int, Finding]]:
    """Each variant's index and finding, as they finish. With `to_launch`, faultless ones also get their C launcher."""

    def examine(index: int) -> Finding:
        variant = variants[index]
        code = offline.examine(variant.call, target, disassemble=False)
        faults = faults_of(code, target, variant.is_large, variant.call.options["num_stages"])
        if to_launch and not faults:
            ahead.prepare(variant.call, target)
        return Finding(code, faults)

    for index, found in in_parallel(examine, deque(range(len(variants))), jobs, timeout, deadline):
        yield index, Finding(None, [f"does not compile: {found.why}"]) if isinstance(found, Failure) else found
