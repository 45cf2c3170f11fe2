"""`compare`, on a user's own model."""

import copy
import pickle

import pytest
import torch
from torch import nn

import tilewise
from helpers import needs_interpreter
from tilewise.benchmarks import BenchmarkError, compare, load
from tilewise.benchmarks.compiling import compiler_on
from tilewise.kernels.runtime import introspection, pinned
from tilewise.kernels.runtime.algorithms import ALGORITHMS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.left_alone, self.idle = nn.BatchNorm1d(256), nn.RReLU(), nn.Dropout(0)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(256, 256), nn.ReLU(inplace=True), nn.Dropout(0.1)) for _ in range(3)
        )

    def forward(self, x, mask):
        x = self.idle(self.left_alone(self.norm(x)))
        for block in self.blocks:
            x = block(x)
        return {"loss": (x if mask.all() else x * mask).sum(), "unused": x.exp()}


def ours(results):
    return [row for row in results.table() if row["provider"] == "tilewise"]


def figures(results, name):
    return {(row["case"], row["provider"]): row[name] for row in results.table()}


def test_it_measures_each_distinct_layer_and_leaves_the_model_as_it_was(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model, x = Model().to(DEVICE, torch.bfloat16).eval(), torch.randn(4096, 256, device=DEVICE).bfloat16()
    model.norm.weight.grad = torch.ones_like(model.norm.weight)
    before, stream, hooked = copy.deepcopy(model), torch.get_rng_state(), []
    model.norm.register_forward_hook(lambda *_: hooked.append(True))
    with torch.no_grad():
        results = tilewise.benchmarks.compare(model, x, mask=torch.ones(4096, 1, device=DEVICE))

    assert [(row["case"], row["calls"], row["status"]) for row in ours(results)] == [
        ("whole model", 1, "ok"),
        ("norm: BatchNorm1d", 1, "ok"),
        ("blocks.0: Sequential", 3, "ok"),
        ("blocks.0.0: Linear", 3, "ok"),
        ("blocks.0.1: ReLU", 3, "ok"),
        ("blocks.0.2: Dropout", 3, "ok"),
    ]
    saved = figures(results, "saved_bytes")
    assert saved["blocks.0.2: Dropout", "tilewise"] < 100 and saved["blocks.0.2: Dropout", "eager"] == 4096 * 256
    printed = capsys.readouterr().out
    assert "Converted, a step takes" in printed and ("weaker baseline" in printed) == (DEVICE == "cpu")
    assert [row.case for row in results.rows if row.provider == "compile"] == ["whole model"] * (DEVICE == "cuda")

    assert [(type(m), m.training) for m in model.modules()] == [(type(m), False) for m in before.modules()]
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [p.grad is not None for p in model.parameters()] == [True] + [False] * 7 and model.norm.weight.grad.all()
    assert torch.equal(torch.get_rng_state(), stream) and not hooked and not any(tmp_path.iterdir())

    results.save("results.json")
    assert load(".") == results == pickle.loads(pickle.dumps(results))
    assert (
        len(results.plot().axes[0].patches) == 6 + (DEVICE == "cuda") and results.plot(x="rows", y="peak").axes[0].lines
    )


@needs_interpreter
def test_without_a_gpu_it_counts_the_same_however_the_model_was_built(capsys):
    def mlp(layers):
        return layers.Sequential(layers.Linear(256, 1024), layers.GELU(), layers.Linear(1024, 256)).bfloat16()

    x = torch.empty(8192, 256, dtype=torch.bfloat16, device="meta")
    plain, *others = (compare(model, x) for model in (mlp(nn), tilewise.convert(mlp(nn)), mlp(tilewise.nn)))
    moved = figures(plain, "bytes_moved")
    assert moved["1: GELU", "eager"] == 5 * 8192 * 1024 * 2
    assert moved["whole model", "tilewise"] != moved["whole model", "eager"]
    assert all(figures(other, "bytes_moved") == moved for other in others)
    assert "Speed was not measured" in capsys.readouterr().out and "median_ms" not in plain.table()[0]
    with pytest.raises(BenchmarkError, match="nothing is timed without a GPU"):
        plain.plot(y="speedup")


def test_it_checks_the_converted_layers_against_the_originals(capsys, monkeypatch):
    def statuses():
        return [(row["status"], row["error"] is not None) for row in ours(compare(model, x))]

    model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.5), nn.BatchNorm1d(16)).to(DEVICE)
    x = torch.randn(12, 8, device=DEVICE)
    assert statuses() == [("ok", True)] * 4 and "against float64: the largest error" in capsys.readouterr().out

    monkeypatch.setitem(ALGORITHMS["matmul"], "twice", lambda a, b, out: torch.mm(2 * a, b, out=out))
    with pinned("matmul", algorithm="twice"):
        assert statuses() == [("wrong", True)] * 2 + [("ok", True)] * 2
    assert "these are WRONG: whole model; 0: Linear." in capsys.readouterr().out


def test_a_check_that_cannot_be_made_says_why_and_keeps_the_figures():
    class InFloat32(nn.Linear):
        def forward(self, x):
            return super().forward(x.float())

    overflowing = nn.Linear(8, 8, dtype=torch.float16)
    nn.init.constant_(overflowing.weight, 6e4)
    for model, why in ((InFloat32(8, 8), "not checked: RuntimeError"), (overflowing, "not checked: unconverted")):
        rows = compare(model.to(DEVICE), torch.ones(4, 8, dtype=model.weight.dtype, device=DEVICE)).rows
        assert rows[0].message.startswith(why) and all(row.status == "ok" and row.peak_bytes for row in rows)


def test_a_frozen_layer_is_measured_forward():
    model = nn.Sequential(nn.Linear(8, 16).requires_grad_(False), nn.Linear(16, 8))
    assert [row["pass"] for row in ours(compare(model, torch.randn(4, 8)))] == [
        "forward+backward",
        "forward",
        "forward+backward",
    ]


def test_mistakes_are_named():
    model, x = nn.BatchNorm1d(8).to(DEVICE), torch.randn(4, 8, device=DEVICE)
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        compare(torch.relu, x)
    with pytest.raises(BenchmarkError, match=r"step does not run .* missing 1 required positional argument"):
        compare(model)
    with pytest.raises(BenchmarkError, match="nothing that requires a gradient"):
        compare(nn.ReLU(), x)
    with pytest.raises(BenchmarkError, match="call it once first"):
        compare(nn.LazyLinear(4), x)
    model.forward = lambda x: nn.BatchNorm1d.forward(model, x)
    with pytest.raises(BenchmarkError, match="calls the model itself"):
        compare(model, x)
    assert model.num_batches_tracked == 0


@pytest.mark.parametrize("error", [0, 1])
def test_a_step_with_and_without_an_op(error, capsys):
    class Squash(tilewise.Op):
        def reference(self, x):
            return (2 * x).tanh()

        def forward(self, x, out):
            torch.tanh(2 * x, out=out)

        def backward(self, dy, x, dx):
            dx.copy_((2 + error) * dy / (2 * x).cosh() ** 2)

    class Squashed(nn.Linear):
        def forward(self, x):
            return torch.tanh(super().forward(x) * 2)

    model = Squashed(8, 8, device=DEVICE)
    rows = compare(model, torch.randn(4, 8, device=DEVICE), ops=[Squash()]).table()
    statuses = {row["provider"]: row["status"] for row in rows if row["provider"] != "compile"}
    assert statuses == {"tilewise": "wrong" if error else "ok", "without ops": "ok", "eager": "ok"}
    assert any(row["provider"] == "compile" for row in rows) == (DEVICE == "cuda")
    assert "has 1 place" in capsys.readouterr().out and "forward" not in vars(model)


def test_a_compiled_model_is_compiled_although_compare_turns_the_compiler_off_and_many_came_before():
    graphs = []
    step = torch.compile(lambda x: 2 * x, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph)
    with introspection.uncompiled(), compiler_on():
        for size in range(2, 12):
            step(torch.ones(size))
    assert len(graphs) == 10
