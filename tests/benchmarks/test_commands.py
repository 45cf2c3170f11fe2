"""`bench` and `inspect` as users start them, and what `inspect` takes for a fault."""

import os
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import triton
from typer.testing import CliRunner

from helpers import run_python
from tilewise import kernels
from tilewise.benchmarks import Case, cli, load, suites
from tilewise.benchmarks.cli import app
from tilewise.benchmarks.run import inspection, runner
from tilewise.benchmarks.run.inspection import Variant, faults_of, idleness_of
from tilewise.benchmarks.run.supervisor import Watch
from tilewise.kernels.runtime import H100, TARGETS, Launch, compiling_for, pinned, wgmma
from tilewise.kernels.runtime.offline import MachineCode

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_benchmark.py"

KERNELS = """
import torch, triton, triton.language as tl
from tilewise.benchmarks import Case, Suite
from tilewise.kernels.runtime import Tiles, launch

@triton.jit
def product(a, b, c, K, KIND: tl.constexpr):
    rows, ks = tl.arange(0, 64), tl.arange(0, 64)
    acc = tl.zeros((64, 64), tl.float32)
    tl.static_assert(KIND != "broken", "made to fail")
    for step in range(tl.maximum(K // 64, 1)):
        x = tl.load(a + rows[:, None] * K + step * 64 + ks[None, :])
        y = tl.load(b + rows[None, :] * K + step * 64 + ks[:, None])
        if KIND == "good":
            acc = tl.dot(x, y, acc)
        elif step % 3 == 0:
            acc = tl.dot(x, y, acc)
    tl.store(c + rows[:, None] * 64 + rows[None, :], acc)

@triton.jit
def cube(tiles, out):
    tl.store(out + tl.arange(0, 64), tl.sum(tl.sum(tiles.load([0, 0, 0]), 0), 0))

@triton.jit
def crowded(x):
    offs = tl.arange(0, 1024)[:, None] * 16 + tl.arange(0, 16)[None, :]
    values = tl.load(x + offs)
    tl.store(x + offs, values + tl.sum(values))

def ours(x, kind):
    launch(crowded, (1,), x.float(), num_warps=1)  # 512 values a thread
    launch(product, (1,), x, x, x, len(x), kind)
    launch(cube, (1,), Tiles(x.view(8, -1, len(x)), (4, 8, 64)), x)

suite = Suite(
    "kernels",
    inputs=lambda case: (case.randn(case.n, case.n), case.kind),
    providers={"ours": ours, "eager": ours},
    cases=[Case(n=n, kind=kind) for n in (1024, 2048) for kind in ("good", "branching", "broken")],
)
"""


def tilewise(*arguments, interpret):
    command = [sys.executable, "-P", "-m", "tilewise", *map(str, arguments)]
    return subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": interpret}, capture_output=True, text=True)


@pytest.fixture
def in_this_process(monkeypatch):
    for module in (cli, runner):
        monkeypatch.setattr(module, "supervise", lambda job, *_, **__: job(Watch()))


def test_bench_fails_if_our_result_is_wrong(tmp_path, no_plots, in_this_process):
    (tmp_path / "wrong.py").write_text(EXAMPLE.read_text().replace("(x - y) * (x - y)", "(x - y) * (x + y)"))
    command = ["bench", str(tmp_path / "wrong.py"), "--quick", "--jobs", "1", "--out", str(tmp_path)]
    done = CliRunner().invoke(app, command)
    assert done.exit_code == 1 and "wrong" in done.output


def test_bench_runs_a_user_s_file_whatever_the_environment(tmp_path):
    done = tilewise("bench", EXAMPLE, "--out", tmp_path, "--quick", interpret="0")
    assert done.returncode == 0, done.stdout + done.stderr
    mine, eager = load(tmp_path / "results.json").rows[:2]
    assert (mine.provider, mine.status, eager.status) == ("mine", "ok", "ok")
    if not torch.cuda.is_available():
        assert (mine.launches, eager.launches, mine.bytes_moved) == (1, 2, 3 * 2 * 2**22)
        assert "Speed was not measured" in done.stdout
    assert (tmp_path / "plots" / "squared-distance.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "lineer"], "there is no suite 'lineer'"),
        (["bench", "missing.py"], "there is no file missing.py"),
        (["bench", "empty.py"], "declares no Suite"),
        (["bench", "linear", "--resume"], "give --out"),
        (["bench", "linear", "--resume", "--out", "new"], "cannot read new/results.json"),
        (["bench", "linear", "--out", "empty.py"], "empty.py"),
        (["report", "empty.py", "empty.py"], "empty.py is damaged"),
        (["inspect", "--target", "sm_1"], "there is no target 'sm_1'"),
    ],
)
def test_mistakes_get_one_line_and_write_nothing(arguments, message, tmp_path, monkeypatch, in_this_process):
    monkeypatch.chdir(tmp_path)
    Path("empty.py").touch()
    done = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert done.exit_code == 2 and message in done.output and done.output.count("\n") == 1
    assert os.listdir() == ["empty.py"]


def test_a_suite_that_lacks_a_package_is_left_out_unless_it_is_named(
    toy, tmp_path, monkeypatch, no_plots, in_this_process
):
    (example,) = suites.load([str(EXAMPLE)])
    monkeypatch.setattr(suites, "load", lambda names: [example, toy(needs=["torch", "not_installed"])])
    named = CliRunner().invoke(app, ["bench", "toy", "--out", str(tmp_path)])
    assert named.exit_code == 2 and "not installed: not_installed" in named.output
    assert "It is left out" in CliRunner().invoke(app, ["bench", "--quick", "--out", str(tmp_path)]).output
    assert {row.suite for row in load(tmp_path / "results.json").rows} == {"squared-distance"}


def test_inspect_compiles_each_tile_once_and_finds_the_faults(tmp_path):
    (tmp_path / "mine.py").write_text(KERNELS)
    done = tilewise("inspect", tmp_path / "mine.py", "--jobs", 2, interpret="1")
    assert done.returncode == 1 and "Variants compiled: 5. Faults: 3." in done.stdout, done.stdout + done.stderr
    assert re.search(r"KIND=good .* HGMMA +128-bit +3 +ok", done.stdout)
    assert re.search(r"crowded .*: spills \d+ bytes", done.stdout)
    assert re.search(r"cube .* TMA +1 +ok", done.stdout)
    assert re.search(r"KIND=branching .*n=2048.*: a large product is not pipelined", done.stdout)
    assert re.search(r"KIND=broken .*does not compile: .*made to fail", done.stdout)


def test_inspect_takes_shapes_of_your_own_in_each_dtype(toy, monkeypatch, in_this_process):
    cases = [Case(n=8, m=1, role="small"), Case(n=64, m=2), Case(n=32, m=3, dtype=torch.float32)]
    seen = []
    monkeypatch.setattr(suites, "load", lambda names: [toy(cases=cases)])
    monkeypatch.setattr(inspection, "compiling_for", lambda target: nullcontext([]))
    monkeypatch.setattr(inspection, "run_ours", lambda suite, case, device: seen.append((case.n, case.m, case.dtype)))
    CliRunner().invoke(app, ["inspect", "toy", "--shape", "n=5", "--shape", "m=7"], catch_exceptions=False)
    assert seen == [(n, m, dtype) for n, m in [(5, 2), (64, 7)] for dtype in (torch.bfloat16, torch.float32)]
    done = CliRunner().invoke(app, ["inspect", "toy", "--shape", "k=5"])
    assert done.exit_code == 2 and "whose shapes read n=64,m=2" in done.output


RACING = """
import torch, triton, triton.language as tl
from tilewise import kernels
from tilewise.benchmarks import Case, Suite
from tilewise.kernels.runtime import Tiles, launch

@triton.jit
def product(boxes, weights, c, steps, KIND: tl.constexpr):
    rows = tl.arange(0, 64)
    acc, gram = tl.zeros((64, 64), tl.float32), tl.zeros((64, 64), tl.float32)
    for step in range(tl.maximum(steps, 1)):
        x, w = boxes.load([0, 0, step * 16]).reshape(64, 16), weights.load([step * 16, 0])
        acc = tl.dot(x, w, acc)
        if KIND == "racing":  # beside a second product, the first stays in flight during the next step's load
            gram = tl.dot(w.T, w, gram)
    tl.store(c + rows[:, None] * 64 + rows[None, :], acc + gram)

def ours(x, images, filters):
    for kind in ("racing", "waiting"):
        launch(product, (1,), Tiles(x.view(8, 8, -1), (8, 8, 16)), Tiles(x, (16, 64)), x, 4, kind)
    kernels.conv(images.movedim(-1, 1), filters.movedim(-1, 1), padding=1)

def inputs(case):
    return [case.randn(*shape, grad=False) for shape in [(64, 64), (32, 56, 56, 64), (64, 3, 3, 64)]]

suite = Suite("racing", inputs=inputs, providers={"ours": ours, "eager": ours}, cases=[Case(dtype=torch.bfloat16)])
"""


def test_inspect_finds_a_write_to_the_registers_of_a_wgmma_in_flight(tmp_path):
    (tmp_path / "mine.py").write_text(RACING)
    done = tilewise("inspect", tmp_path / "mine.py", "--jobs", 1, interpret="0")
    assert done.returncode == 1 and "Variants compiled: 3. Faults: 1." in done.stdout, done.stdout + done.stderr
    assert re.search(r"KIND=racing .*: overwrites the registers of a wgmma in flight", done.stdout)
    assert re.search(r"implicit_gemm .*BOX=.* HGMMA +TMA +3 +ok", done.stdout)


READ, COMMIT = "HGMMA.64x64x16.F32.BF16 R24, R8, gdesc[UR8], R24", ", gsb0"
OTHER, WAIT = "HGMMA.64x64x16.F32.BF16 R56, gdesc[UR4], R56, gsb0", "WARPGROUP.DEPBAR.LE gsb0, 0x"


@pytest.mark.parametrize(
    ("lines", "racing"),
    [
        (["LDSM.16.M88.4 R8, [R2]", READ + COMMIT, WAIT + "1", "@P0 BRA 0x0", WAIT + "0"], [0]),
        (["LDSM.16.M88.4 R8, [R2]", READ + COMMIT, WAIT + "0", "@P0 BRA 0x0"], []),
        (["LDSM.16.M88.4 R8, [R2]", READ + COMMIT, OTHER, WAIT + "1", "@P0 BRA 0x0"], []),
        ([READ, WAIT + "0", "MOV R11, RZ", "MOV R12, RZ", "SHFL.IDX PT, R9, R0, RZ, 0x1f"], [2, 4]),
        ([READ + COMMIT, "STS [R2], R8", "ISETP.GE.AND P0, PT, R8, RZ, PT", "EXIT", "MOV R8, RZ"], []),
        ([READ + COMMIT, "@P0 BRA 0x30", WAIT + "0", "MOV R8, RZ"], [3]),
        ([READ + COMMIT, "BRA 0x30", "MOV R8, RZ", "@P0 " + WAIT + "0", "MOV R8, RZ"], [4]),
        ([READ + COMMIT, "@P0 BRA 0x0", "EXIT"], []),
    ],
)
def test_a_wgmma_reads_its_operand_until_a_wait_ends_it(lines, racing):
    sass = "\n".join(f"/*{16 * i:04x}*/    {line} ;    /* 0x00 */" for i, line in enumerate(lines))
    assert wgmma.racing_writes(sass) == [16 * i for i in racing]


SERIALISED = """
import torch, triton, triton.language as tl
from tilewise.kernels.runtime import H100, compiling_for, launch, offline

@triton.jit
def product(a, c, K, LEAST: tl.constexpr):
    rows, ks = tl.arange(0, 128), tl.arange(0, 64)
    acc = tl.zeros((128, 128), tl.float32)
    for step in range(tl.maximum(tl.cdiv(K, 64), LEAST)):
        x = tl.load(a + rows[:, None] * K + step * 64 + ks[None, :])
        acc = tl.dot(x, tl.load(a + rows[None, :] * K + step * 64 + ks[:, None]), acc)
    tl.store(c + rows[:, None] * 128 + rows[None, :], acc, mask=rows[:, None] < K)

c = torch.empty(128, 4096, device="meta")
with compiling_for(H100) as launches:
    for least in (0, 1):
        launch(product, (1,), c.bfloat16(), c, 4096, least, num_warps=8)
print([offline.examine(call, H100, disassemble=False).serialised for call in launches])
"""


@pytest.mark.skipif(not triton.__version__.startswith("3.6"), reason="only Triton 3.6 is known to provoke C7515")
def test_ptxas_s_warning_is_read(tmp_path):
    (tmp_path / "serialised.py").write_text(SERIALISED)
    assert run_python(tmp_path / "serialised.py", interpret=False) == "[True, False]\n"


@pytest.mark.parametrize(
    ("change", "fault", "elsewhere"),
    [
        ({"shared_memory": 232_449}, "shared memory", True),
        ({"spilled_bytes": 8}, "spills 8 bytes", False),
        ({"serialised": True}, "C7515", False),
        ({"tensor_instruction": None}, "off the tensor cores", False),
        ({"stages": 1}, "not pipelined", False),
    ],
)
def test_faults(change, fault, elsewhere):
    clean = MachineCode(128, 0, 65_536, "HGMMA", "TMA", 3, serialised=False, multiplies=True, assembly="")
    assert faults_of(clean, H100, True, 3) == []
    (found,) = faults_of(clean._replace(**change), H100, True, 3)
    assert fault in found
    assert bool(faults_of(clean._replace(**change), TARGETS["sm_86"], True, 3)) == elsewhere


@pytest.mark.parametrize(
    ("sizes", "pins", "idle"),
    [
        ((4096, 768, 3072), {}, None),
        ((4096, 768, 3072), {"block_n": 256, "splits": 1}, "27%"),
        ((2304, 768, 8192), {"block_n": 128, "splits": 1}, "18%"),
        ((2304, 768, 8192), {"block_n": 256, "splits": 2}, None),
        ((3072, 768, 4096), {"block_n": 128, "splits": 1}, "45%"),
        ((4096, 768, 768), {"block_n": 256, "splits": 1}, None),
    ],
)
def test_a_long_product_must_fill_the_card(sizes, pins, idle):
    M, N, K = sizes
    with compiling_for(H100) as launches, pinned("matmul", block_m=128, **pins):
        kernels.linear(*(torch.empty(rows, K, dtype=torch.bfloat16, device="meta") for rows in (M, N)))
    faults = idleness_of(Variant(launches[0], ""), H100)
    assert [f"leaves {idle} of the SMs idle" in fault for fault in faults] == ([True] if idle else [])


GATED = """
import torch
from tilewise import activations
from tilewise.autograd.linear_groups import Mlp
from tilewise.benchmarks import Case, Suite
from tilewise.benchmarks.run.inspection import collect
from tilewise.kernels.runtime import H100, pinned

def inputs(case):
    return case.randn(4096, 768), case.randn(3072, 768), case.randn(768, 3072), torch.zeros(1, dtype=torch.int64)

def gated(x, first, last, seed):
    return Mlp((activations.silu, None), True, 0.1)(x, None, seed, first, None, first, None, last, None)

providers = {"tilewise": gated, "eager": gated}
suite = Suite("gated", inputs=inputs, providers=providers, cases=[Case("one")], passes=("forward+backward",))
with pinned("matmul", block_m=128, block_n=256, splits=1):
    variants, _ = collect([suite], H100)
print(*(variant.label.partition("stages=4")[2] for variant in variants if "matmul" in variant.call.name), sep=",")
"""


def test_dropout_and_gates_are_inspected_beside_the_plain_product_of_their_tile():
    extras = {words.strip() for words in run_python("-c", GATED, interpret=False).split(",")}
    assert extras >= {"", "dropout", "gate overlap", "gate backward gather"}


@pytest.mark.parametrize(
    ("M", "N", "K", "is_large"),
    [
        (4096, 768, 768, True),
        (100352, 96, 96, True),
        (16, 11008, 4096, False),
        (2, 64, 524288, False),
        (10**6, 64, 16, False),
        (256, 256, 256, False),
    ],
)
def test_a_large_product_is_one_that_arithmetic_limits(M, N, K, is_large):
    shapes = {"a": (M, K), "b": (K, N), "partials": (512, M, N), "saved": (M, N)}
    call = Launch(None, (1, 1, 1), {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}, {})
    assert Variant(call, "").is_large == is_large
