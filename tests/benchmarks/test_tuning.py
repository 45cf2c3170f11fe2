"""The tuner against a pretend clock, its tables, and what a table may make a launcher do."""

import copy
import json
import random
import re
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch
import triton
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import DEVICE, FLOATS, compare, names, randn
from tilewise import explain, kernels, nn
from tilewise.benchmarks import BenchmarkError, tune
from tilewise.benchmarks.run.inspection import Finding
from tilewise.benchmarks.run.processes import Failure
from tilewise.benchmarks.run.supervisor import Watch
from tilewise.benchmarks.run.timing import Clocked, spread_of
from tilewise.benchmarks.tuning import search
from tilewise.benchmarks.tuning.undo import undone
from tilewise.kernels.conv import outside
from tilewise.kernels.linear import backward, launcher, product, tiles
from tilewise.kernels.linear.tiles import Problem, Tile
from tilewise.kernels.runtime import H100, INTERPRETING, TARGETS, pinned, recording, table
from tilewise.kernels.runtime.settings import changed
from tilewise.kernels.runtime.tuning import PYTORCH, Family, lookup
from tilewise.nn import functional as F

CARD = "Pretend GPU"
PROBLEM = Problem(64, 64, 64, torch.float32, form="nt")
KEY = "matmul M=64 N=64 K=64 dtype=float32 aligned form=nt"
NARROW, WIDE, DEEP = (Tile("pointer", 64, n, k, 4, 3) for n, k in ((32, 32), (64, 32), (64, 64)))

pretending = pytest.mark.skipif(not INTERPRETING, reason="the pretend clock times interpreted kernels")


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWISE_TABLES", str(tmp_path))
    table.entries.cache_clear()
    yield table.path_of(CARD)
    table.entries.cache_clear()


@pytest.fixture
def three_tiles(monkeypatch, card):
    """The only alternatives. The rules' tile takes 4 ms, and these 5, 2 and 3."""

    def launch(kernel, grid, *args, real=launcher.launch, **named):
        card.work("product", {(32, 32): 5, (64, 32): 2, (64, 64): 3}[named["BLOCK_N"], named["BLOCK_K"]])
        real(kernel, grid, *args, **named)

    def by_the_rules(*args):
        card.work("rules", 1)
        return DEEP

    monkeypatch.setattr(product, "FAMILY", Family("matmul", lambda problem, target: [NARROW, WIDE, DEEP]))
    monkeypatch.setattr(product, "choose", by_the_rules)
    monkeypatch.setattr(launcher, "launch", launch)
    monkeypatch.setattr(sys.modules["tilewise.kernels.runtime.replay"], "observers", [[]])  # the clock needs the Python


@pytest.fixture
def racing_pytorch(monkeypatch, card):
    """Makes PyTorch the only alternative, given the milliseconds that our product and its own take the device."""

    def install(ours, theirs):
        def multiply(*args, real=launcher._multiply):
            card.work("ours", ours)
            return real(*args)

        def multiply_outside(*args, real=launcher._multiply_outside):
            card.work("pytorch", theirs)
            return real(*args)

        monkeypatch.setattr(product, "FAMILY", tiles.FAMILY._replace(alternatives=lambda problem, target: []))
        monkeypatch.setattr(launcher, "_multiply", multiply)
        monkeypatch.setattr(launcher, "_multiply_outside", multiply_outside)
        monkeypatch.setattr(sys.modules["tilewise.kernels.runtime.replay"], "observers", [[]])

    return install


def step():
    return kernels.linear(randn(64, 64), randn(64, 64))


def winner(problem=PROBLEM):
    with changed(card=CARD, target=H100):
        return lookup(tiles.FAMILY, problem, torch.empty(0))


def entry(tile):
    return {"choice": tile._asdict()}


@pretending
def test_the_fastest_is_stored_used_and_not_searched_again(three_tiles, timer, path):
    (done,) = tune(step, timer=timer).searches
    assert [candidate.speed for candidate in done.candidates] == pytest.approx([4 / 5, 2, 4 / 3])
    stored = {KEY: {"choice": WIDE._asdict(), "ms": 2, "rules_ms": 4, "complete": True}}
    assert json.loads(path.read_text()) == {"format": 2, "card": CARD, "triton": triton.__version__, "entries": stored}
    with changed(card=CARD), recording() as launches:
        step()
    assert (launches[0].arguments["BLOCK_N"], launches[0].arguments["BLOCK_K"]) == (64, 32)
    again = tune(step, timer=timer)
    assert (again.known, again.searches) == (1, [])


@pretending
@pytest.mark.parametrize("fault", ["wrong", "failed"])
def test_a_candidate_that_writes_nothing_or_raises_cannot_win(three_tiles, timer, monkeypatch, fault):
    def launch(*args, real=launcher.launch, **named):
        if (named["BLOCK_N"], named["BLOCK_K"]) != (64, 32):
            real(*args, **named)
        elif fault == "failed":
            raise RuntimeError("out of resources")

    monkeypatch.setattr(launcher, "launch", launch)
    done = tune(step, timer=timer)
    assert [candidate.status for candidate in done.searches[0].candidates] == ["timed", fault, "timed"]
    assert done.searches[0].winner == DEEP and len(done.faults) == 1


@pretending
@pytest.mark.parametrize("status", ["GPU fault", "hung"])
def test_a_candidate_that_ends_its_process_is_stored_and_not_met_again(three_tiles, timer, card, monkeypatch, status):
    met = []

    def launch(*args, real=launcher.launch, **named):
        if (named["BLOCK_N"], named["BLOCK_K"]) == (64, 32):
            met.append(True)
            card.is_lost = len(met) == 1 and status == "GPU fault"
        real(*args, **named)

    monkeypatch.setattr(launcher, "launch", launch)
    name = f"{KEY}: {search.describe(WIDE)}"
    # A hang is noticed by the supervisor, which tells the next process.
    watch = Watch(lost={name: Failure("hung", "it made no progress")} if status == "hung" else {})
    tune(step, timer=timer, watch=watch, budget=0 if status == "hung" else 60)
    assert table.entries(CARD)[name]["status"] == status
    card.is_lost, met[:] = False, [True]
    done = tune(step, timer=timer)
    assert [candidate.status for candidate in done.searches[0].candidates] == ["timed", status, "timed"]
    assert done.searches[0].winner == DEEP and met == [True] and done.faults[0].startswith(f"{name}: {status}")
    assert tune(step, timer=timer, again=True).searches[0].winner == WIDE


@pretending
def test_a_candidate_that_spills_is_never_run(three_tiles, timer, monkeypatch):
    def sizes(call, target=None):
        return call.arguments["BLOCK_N"], call.arguments["BLOCK_K"]

    def examine_all(variants, target, jobs, **_):
        assert [sizes(variant.call) for variant in variants] == [(32, 32), (64, 32)]  # the third is the rules' own
        return enumerate([Finding(None, []), Finding(None, ["spills 8 bytes"])])

    monkeypatch.setattr(search, "INTERPRETING", False)
    monkeypatch.setattr(search.offline, "variant", sizes)
    monkeypatch.setattr(search, "examine_all", examine_all)
    (done,) = tune(step, timer=timer).searches
    assert [(c.status, c.why) for c in done.candidates] == [("timed", ""), ("pruned", "spills 8 bytes"), ("timed", "")]
    assert done.winner == DEEP


@pretending
@pytest.mark.parametrize(
    ("device_us", "host_us", "expected"),
    [
        ((40, 30), (10, 10), PYTORCH),
        ((30, 40), (10, 10), None),
        ((5, 8), (20, 10), PYTORCH),  # ours is faster only on the device, and the caller waits for the host
        ((8, 5), (10, 20), None),
        ((30, 40), (20, 10), None),  # the device hides the host
        ((5, 8), (21, 20), None),  # the host's times differ by noise
    ],
)
def test_pytorch_is_kept_where_the_caller_waits_less(racing_pytorch, timer, device_us, host_us, expected):
    racing_pytorch(*(us / 1e3 for us in device_us))
    timer.clock = lambda *_: [Clocked(spread_of([us]), None) for us in host_us]
    assert tune(step, timer=timer).searches[0].winner == winner() == expected
    with changed(card=CARD), recording() as launches:
        step()
    assert len(launches) == (expected is None)


@pretending
def test_pytorch_can_win_a_call_although_it_wins_no_product_alone(racing_pytorch, timer, card, monkeypatch):
    def multiply_all(products, *args, real=backward.multiply_all):
        if any(product.outside_algorithm is None for product in products):
            card.work("shared by our products", 4)
        real(products, *args)

    def both_gradients():
        kernels.linear_backward(randn(16, 24), randn(16, 32), randn(24, 32))

    racing_pytorch(2, 3)
    monkeypatch.setattr(backward, "multiply_all", multiply_all)
    done = tune(both_gradients, timer=timer)
    assert [(search.winner, search.ms) for search in done.searches] == [(None, 8), (None, 8), (PYTORCH, 6)]
    with changed(card=CARD), recording() as launches:
        both_gradients()
    assert not any("matmul" in name for name in names(launches))
    assert not tune(both_gradients, timer=timer).searches


def leaving_to_pytorch(is_left):
    return changed(on_lookup=lambda family, problem, _: PYTORCH if family.races_pytorch and is_left(problem) else None)


@pytest.mark.parametrize("form", ["nt", "nn", "tn"])
def test_any_product_of_a_layer_can_be_pytorch_s(form):
    x, w, b = (randn(*shape, grad=True) for shape in ((40, 32), (24, 32), (24,)))
    dy = randn(40, 24) * (torch.arange(40, device=DEVICE) % 4 == 0)[:, None]
    with leaving_to_pytorch(lambda problem: problem.form == form), pinned("zero_rows", scan=True):
        with recording() as launches:
            y = F.linear(x, w, b)
            found = y, *torch.autograd.grad(y, (x, w, b), dy)
    y = torch.nn.functional.linear(x, w, b)
    torch.testing.assert_close(found, (y, *torch.autograd.grad(y, (x, w, b), dy)))
    assert sum("matmul" in name for name in names(launches)) == 2


def test_products_that_skip_ignored_rows_stay_ours():
    x, w = randn(12, 16, grad=True), randn(40, 16, grad=True)
    target = torch.tensor([3, -100, 7] * 4, device=DEVICE)
    with leaving_to_pytorch(lambda problem: True):
        compare(
            lambda x, w: F.linear_cross_entropy(x, w, target),
            lambda x, w: torch.nn.functional.cross_entropy(x @ w.T, target),
            x,
            w,
        )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("groups", [1, 6])
@pytest.mark.parametrize("role", ["forward", "transposed", "dw"])
def test_any_part_of_a_convolution_can_be_pytorch_s(role, groups, layout):
    shapes = (2, 6, 5, 5), (6, 6 // groups, 3, 3)
    x, w = (randn(*shape).contiguous(memory_format=layout).requires_grad_() for shape in shapes)
    b, dy = randn(6, grad=True), randn(2, 6, 5, 5).contiguous(memory_format=layout)
    # A depthwise layer's two gradients are one kernel, until PyTorch takes the input's.
    roles = (role, "transposed") if groups > 1 and role == "dw" else (role,)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with leaving_to_pytorch(lambda problem: problem.form.startswith(roles)):
            with mock.patch.object(outside, "_finish", wraps=outside._finish) as by_pytorch:
                y = F.conv2d(x, w, b, padding=1, groups=groups, activation="relu")
                found = y, *torch.autograd.grad(y, (x, w, b), dy)
        y = torch.nn.functional.conv2d(x, w, b, padding=1, groups=groups).relu()
        torch.testing.assert_close(found, (y, *torch.autograd.grad(y, (x, w, b), dy)))
    assert by_pytorch.call_count == len(roles)


def test_explain_names_what_the_table_leaves_to_pytorch():
    other = tiles.FAMILY.key(PROBLEM._replace(N=8))
    table.store(CARD, {KEY: entry(PYTORCH), other: entry(PYTORCH)})
    model, x = nn.Linear(64, 64).to(DEVICE), randn(48, 64)
    assert "tilewise tune" not in str(explain(model, x))
    with changed(card=CARD):
        alone, with_inputs = explain(model), explain(model, x)
    assert sorted(alone.tuned_to_pytorch) == sorted([KEY, other])
    assert with_inputs.tuned_to_pytorch == [KEY.replace("M=64", "M=48")]
    assert "`tilewise tune` found it faster on this card: 1\n  matmul M=48" in str(with_inputs)
    assert "addmm" in with_inputs.step.left[0].operators


def test_a_winner_serves_the_batch_sizes_that_are_nearest_to_it():
    tile = tiles.alternatives(PROBLEM, H100)[1]
    measured = {64: entry(tile), 100: {"choice": None}, 1000: entry(PYTORCH), 5000: entry(tile._replace(stages=99))}
    table.store(CARD, {tiles.FAMILY.key(PROBLEM._replace(M=M)): value for M, value in measured.items()})
    expected = {31: None, 60: tile, 79: tile, 81: None, 499: None, 500: PYTORCH, 2000: PYTORCH, 4000: None}
    assert {M: winner(PROBLEM._replace(M=M)) for M in expected} == expected
    for change in ({"N": 65}, {"K": 65}, {"dtype": torch.float16}, {"form": "nt+relu"}, {"tf32": True}):
        assert winner(PROBLEM._replace(M=1000, **change)) is None


def test_a_weight_gradient_s_winner_is_cut_anew_for_another_batch():
    measured, other = (Problem(64, 64, K, torch.bfloat16, form="tn") for K in (4096, 3000))
    tile = max(tiles.alternatives(measured, H100), key=lambda tile: tile.splits)
    table.store(CARD, {tiles.FAMILY.key(measured): entry(tile)})
    assert tile not in tiles.alternatives(other, H100)
    assert winner(other) in tiles.alternatives(other, H100) and winner(other)._replace(splits=tile.splits) == tile


@pretending
def test_a_spent_budget_times_nothing(three_tiles, timer, card):
    done = tune(step, timer=timer, budget=0)
    assert done.is_cut_short and not card.replays and table.entries(CARD) == {}


def test_a_training_step_is_taken_back():
    model = torch.nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), torch.nn.BatchNorm1d(8), torch.nn.Dropout())
    model.to(DEVICE)
    fresh, used = torch.optim.SGD(model.parameters(), 0.1, 0.9), torch.optim.SGD(model.parameters(), 0.1, 0.9)
    x, out, generator = randn(4, 8), randn(4, 8), torch.Generator()

    def train(*optimizers):
        model.zero_grad()
        model(x.mul_(2 + random.random() + torch.rand((), generator=generator))).square().sum().backward()
        kernels.activate(x, "relu", out=out)
        for optimizer in optimizers:
            optimizer.step()

    def state():
        grads, versions = zip(*((p.grad, p._version) for p in model.parameters()), strict=True)
        generators = torch.get_rng_state(), generator.get_state(), random.getstate()[1][-1]
        return copy.deepcopy((model.state_dict(), grads, versions, used.state_dict()["state"], x, out, generators))

    train(used)
    before, weight = state(), model[0].weight.clone()
    with pytest.raises(KeyError), undone():
        train(fresh, used)
        assert not torch.equal(model[0].weight, weight)
        raise KeyError
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert not fresh.state


@pytest.mark.parametrize("is_stale", [True, False])
def test_a_view_made_without_gradients_does_not_stop_the_step(is_stale):
    weight = torch.nn.Parameter(torch.ones(4))
    with torch.no_grad():
        view = weight[:2]
        if is_stale:
            weight += 1
    with undone(), torch.no_grad():
        weight += 10
    assert view.detach().tolist() == [1 + is_stale] * 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 1, "card": "Pre', "is damaged"),
        ("[]", "is damaged"),
        ('{"format": 3}', "has format 3"),
        ('{"format": 1, "card": "Other", "triton": "1"}', "was measured on Other"),
        (json.dumps({"format": 1, "card": CARD, "triton": triton.__version__, "entries": {KEY: 3}}), "is damaged"),
    ],
)
def test_a_bad_table_is_named_once_ignored_and_kept(text, message, path, timer):
    path.write_text(text)
    with pytest.warns(UserWarning, match=f"{re.escape(str(path))} {message}") as caught:
        assert winner() is winner() is None
    assert len(caught) == 1
    with changed(target=H100), pytest.raises(BenchmarkError, match="Move it away"):
        tune(step, timer=timer)
    assert path.read_text() == text


@pytest.mark.parametrize(
    "change",
    [{"stages": 99}, {"precision": "tf32"}, {"block_k": 256}, {"algorithm": "persistent"}, {"splits": 0}, {"x": [1]}],
)
def test_an_invalid_winner_is_never_launched(change):
    table.store(CARD, {KEY: {"choice": tiles.alternatives(PROBLEM, H100)[0]._asdict() | change}})
    with pytest.warns(UserWarning, match="invalid or does not fit"):
        assert winner() is None


def test_a_stored_winner_need_not_be_on_the_shortlist():
    problem = Problem(4096, 768, 3072, torch.bfloat16, form="nt")
    tile = Tile("persistent", 128, 256, 64, 8, 4, splits=5, pieces=4, repack=True)
    assert tile not in tiles.alternatives(problem, H100)
    table.store(CARD, {tiles.FAMILY.key(problem): entry(tile)})
    assert winner(problem) == tile


@pytest.mark.parametrize(("then", "now"), [("six", "bf16x6"), ("three", "fp16x3")])
def test_a_table_of_format_1_keeps_its_winners(path, then, now):
    problem = Problem(512, 512, 512, torch.float32)
    tile = next(tile for tile in tiles.alternatives(problem, H100) if tile.precision == now)
    entries = {tiles.FAMILY.key(problem): entry(tile._replace(precision=then)), "another": {"choice": None, "ms": 1}}
    path.write_text(json.dumps({"format": 1, "card": CARD, "triton": triton.__version__, "entries": entries}))
    assert winner(problem) == tile
    table.store(CARD, {KEY: entry(WIDE)})
    assert winner(problem) == tile and table.entries(CARD)["another"] == entries["another"]


def test_pins_override_the_user_s_winners_and_those_the_shipped_ones(path, tmp_path, monkeypatch):
    shipped = tiles.choose(PROBLEM, H100)
    own = shipped._replace(stages=4)
    monkeypatch.setattr(table, "SHIPPED", tmp_path / "shipped")
    table.SHIPPED.mkdir()
    table.store(CARD, {KEY: entry(shipped)}).rename(table.SHIPPED / path.name)
    assert winner() == shipped and winner(PROBLEM._replace(N=65)) is None
    table.store(CARD, {KEY: entry(own)})
    assert winner() == own
    with pinned("matmul", stages=3):
        assert winner() == shipped
    with pinned("matmul", algorithm="halves"):
        assert winner() is None  # the rules choose its tile
    monkeypatch.setenv("TILEWISE_TABLES", "off")
    table.entries.cache_clear()
    assert winner() is None


def test_writers_keep_each_other_s_entries(path):
    def write(writer):  # each opens the lock anew, as a process would
        for i in range(5):
            table.store(CARD, {f"{writer} {i}": {"choice": None}})

    threads = [threading.Thread(target=write, args=(writer,)) for writer in range(4)]
    for method in ("start", "join"):
        for thread in threads:
            getattr(thread, method)()
    assert len(table.read(path, CARD)) == 20


sizes = st.one_of(st.integers(1, 300), st.integers(1, 200_000))


@settings(max_examples=80)
@given(
    st.builds(
        Problem, sizes, sizes, sizes, st.sampled_from(FLOATS), st.booleans(), st.booleans(), ragged=st.booleans()
    ),
    st.sampled_from(list(TARGETS.values())),
)
def test_every_alternative_keeps_the_launcher_s_terms(problem, target):
    options = tiles.alternatives(problem, target)
    assert options
    for tile in options:
        assert tiles.shared_memory(tile, problem.dtype) <= target.shared_memory
        assert (
            tile.block_m <= 256
            and tile.block_k <= 128
            and (tile.block_n - tile.rest_n) // tile.pieces % 32 == tile.rest_n % 32 == 0
        )
        assert tile.precision != "tf32" or problem.tf32
        assert tile.splits == 1 or tile.splits * problem.M * problem.N * 4 <= 2**27
        assert tile.algorithm != "persistent" or (tile.repack and target.has_tma)


def test_batch_sizes_share_a_fixed_menu():
    problems = [Problem(M, 3072, 768, torch.bfloat16) for M in range(1, 4097, 45)]
    tried = {tile._replace(splits=1) for problem in problems for tile in tiles.alternatives(problem, H100)}
    assert len({tile._replace(dependent=False) for tile in tried}) <= 36


def test_only_the_tuner_asks_for_a_dependent_launch():
    problem = Problem(4096, 3072, 768, torch.bfloat16)
    usual = tiles.choose(problem, H100)
    assert not usual.dependent
    assert [tile for tile in tiles.alternatives(problem, H100) if tile.dependent] == [usual._replace(dependent=True)]


@pytest.mark.parametrize("persistent", ["dx", "dw"])
def test_winners_of_different_algorithms_share_kept_rows(persistent):
    x, w, dy = (randn(*shape, dtype=torch.bfloat16, grad=True) for shape in ((160, 64), (64, 64), (160, 64)))
    dy = dy.detach() * (torch.arange(160, device=DEVICE) % 8 == 0)[:, None]
    for name, problem in {
        "dx": Problem(160, 64, 64, x.dtype, form="nn"),
        "dw": Problem(64, 64, 160, x.dtype, form="tn"),
    }.items():
        algorithm = "persistent" if name == persistent else "pointer"
        options = [tile for tile in tiles.alternatives(problem, H100) if tile.algorithm == algorithm]
        table.store(CARD, {tiles.FAMILY.key(problem): entry(max(options, key=lambda tile: tile.block_k))})
    with changed(card=CARD), pinned("zero_rows", scan=True, most=100):
        launches = compare(F.linear, torch.nn.functional.linear, x, w, grad_output=dy)
    assert sum("persistent" in name for name in names(launches)) == 1


@pytest.mark.parametrize(
    ("groups", "layout", "families"),
    [(1, torch.contiguous_format, {"convolution", "implicit", "matmul"}), (6, torch.channels_last, {"sliding"})],
)
def test_any_mix_of_convolution_s_alternatives_is_right(groups, layout, families):
    x, w = (randn(*shape).contiguous(memory_format=layout) for shape in ((1, 6, 5, 5), (6, 6 // groups, 3, 3)))
    asked, chosen, picker = set(), {}, random.Random(0)

    def any_winner(family, problem, winner):
        options = family.alternatives(problem, H100)
        asked.update([family.name] * bool(options))
        return chosen.setdefault((family.name, problem), picker.choice(options)) if options else None

    def convolution(functional):
        return lambda x, w: functional.conv2d(x, w, stride=2, padding=1, groups=groups)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for _ in range(3):
            chosen.clear()
            with changed(on_lookup=any_winner):
                compare(convolution(F), convolution(torch.nn.functional), x, w)
    assert asked == families


def test_mistakes_are_explained():
    with pytest.raises(BenchmarkError, match="functions without arguments"):
        tune(nn.Linear(2, 2))
    with pytest.raises(BenchmarkError, match="nothing ran that can be tuned"):
        tune(lambda: None)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this is what happens without a GPU")
def test_without_a_gpu_the_command_compiles_and_stores_nothing(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch, tilewise\n"
        "layer = tilewise.nn.Linear(16, 32).bfloat16()\n"
        "def step():\n    layer(torch.ones(2, 16).bfloat16())\n"
    )
    command = [sys.executable, "-P", "-m", "tilewise", "tune", f"{tmp_path}/mine.py:step", "--jobs", "2"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "matmul M=2 N=32 K=16 dtype=bfloat16" in done.stdout and "clean   algorithm=few_rows" in done.stdout
    assert "nothing was timed or stored" in done.stdout and not list(tmp_path.glob("*.json"))


@pytest.mark.skipif(INTERPRETING, reason="needs a GPU")
def test_a_real_search_stores_a_winner_that_is_right():
    x, w = randn(16, 2048, dtype=torch.bfloat16), randn(1024, 2048, dtype=torch.bfloat16)
    done = tune(lambda: F.linear(x, w), jobs=2)
    assert not done.faults and done.searches[0].ms > 0
    assert table.entries(torch.cuda.get_device_name())[done.searches[0].key]["complete"]
    compare(F.linear, torch.nn.functional.linear, x, w)
