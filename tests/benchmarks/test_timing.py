import inspect
import warnings
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from helpers import needs_gpu
from tilewise.benchmarks import Case, Goal, Provider, load, run, suites
from tilewise.benchmarks.report import tables
from tilewise.benchmarks.run import timing

pytestmark = pytest.mark.usefixtures("no_plots")


def by_provider(results):
    return {row.provider: row for row in results.rows}


@pytest.mark.parametrize(
    ("pass_", "ms", "flops"), [("forward", 1, 10), ("backward", 3, 20), ("forward+backward", 4, 30)]
)
def test_each_pass_is_charged_its_own_work(toy, timer, tmp_path, pass_, ms, flops):
    results = run(toy(passes=[pass_], flops=lambda case: (10, 20)), out=tmp_path, timer=timer)
    ours, eager = results.rows
    assert (ours.status, ours.timing, ours.flops, ours.peak_bytes, ours.error) == ("ok", "graph", flops, 512, 0)
    assert (ours.p20_ms, ours.median_ms, ours.p80_ms, eager.median_ms) == (ms, ms, ms, 2 * ms)
    assert load(tmp_path / "results.json") == results
    assert (results.environment.gpu, results.environment.ceilings) == ("Pretend GPU", timer.ceilings())


def test_providers_take_turns_on_inputs_that_outgrow_the_cache(toy, card, timer, tmp_path):
    run(toy(), out=tmp_path, timer=timer)
    assert [nodes[0].name for nodes in card.replays[-4:]] == ["ours", "eager", "eager", "ours"]
    # Each call reads 512 bytes and writes 512, and the cache holds 1024.
    assert len({node.address for nodes in card.replays for node in nodes}) == 2 * 4
    assert {len(nodes) for nodes in card.replays} == {4}


def test_the_spread_is_the_20th_and_80th_percentile():
    assert timing.spread_of(range(101)) == (20, 50, 80)


def test_host_time_is_apart_from_device_time(toy, doubler, timer, tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def slow_to_launch(x, function=doubler("slow", 0.01)):  # noqa: B008
        clock.now += 7e-6 if clock.calls >= 2 else 1e-3  # as our launchers do after a setting has changed
        clock.calls += 1
        return function(x)

    @contextmanager
    def slow_to_enter():
        clock.now, clock.calls = clock.now + 1, 0
        yield

    row = run(toy(more={"slow": Provider(slow_to_launch, context=slow_to_enter)}), out=tmp_path, timer=timer).rows[-1]
    assert (row.host_us, row.median_ms) == pytest.approx((7, 0.01))


def test_a_provider_that_is_slow_to_launch_loses_by_the_wall_clock(toy, card, timer, tmp_path, monkeypatch):
    host = SimpleNamespace(ms=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: host.ms / 1e3))
    monkeypatch.setattr(card, "synchronize", lambda: setattr(host, "ms", max(host.ms, card.now)))

    def provider(host_ms, device_ms):
        def call(x):
            card.now = max(card.now, host.ms)  # the device cannot start before it is asked
            card.work("", device_ms)
            host.ms += host_ms
            return 2 * x

        return call

    suite = toy(providers={"ours": provider(4, 1), "eager": provider(1, 2)}, goals=[Goal("2x", 2, against="eager")])
    results = run(suite, out=tmp_path, timer=timer)
    assert [(row.median_ms, row.host_us, row.wall_ms) for row in results.rows] == [(1, 4000, 4), (2, 1000, 2)]
    assert [line[2:] for line in tables.goals(results).rows] == [
        ["device time", "met", "2.00x eager in 1 case"],
        ["wall clock", "missed", "0.50x eager in 1 case"],
    ]
    assert "By the wall clock, which counts the host too, we run at 0.50x (toy), and lose 1." in tables.claim(results)


def test_a_provider_that_launches_nothing_has_no_device_time(toy, timer, tmp_path):
    goals = [Goal("", 1, against="idle")]
    results = run(toy(more={"idle": lambda x: 2 * x}, goals=goals), out=tmp_path, timer=timer)
    idle = results.rows[-1]
    assert (idle.status, idle.timing, idle.median_ms) == ("ok", "empty", None) and idle.wall_ms > 0
    page = (tmp_path / "report.md").read_text()
    assert "| idle | no launch |" in page and "| device time | not measured |" in page and "| 0.00x" not in page


def test_a_run_leaves_frozen_flags_as_they_were(toy, timer, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends, "flags_frozen", lambda: True)  # as importing OpInfo leaves them
    seen = set()

    def watching(x):
        seen.add(torch.backends.cudnn.benchmark)
        return 2 * x

    tf32 = suites.load(["linear-fp32"])[0].provider("eager-tf32").context
    row = run(toy(more={"watching": Provider(watching, context=tf32)}), out=tmp_path, timer=timer).rows[-1]
    assert (row.status, seen, torch.backends.cudnn.benchmark) == ("ok", {True}, False)


def test_ceilings_count_both_directions_and_take_the_faster_copy(timer, monkeypatch):
    times = iter([4.0, 2.0, 8.0])
    monkeypatch.setattr(timer, "device_ms", lambda entries: [timing.Reading(*[next(times)] * 3)])
    ceilings = timing.Timer.ceilings(timer, size=16)
    assert ceilings.copy_gb_per_s == pytest.approx(2 * 8192 / 2e-3 / 1e9)
    assert ceilings.bf16_tflop_per_s == pytest.approx(2 * 16**3 / 8e-3 / 1e12)


def test_a_provider_that_waits_for_the_device_is_timed_without_a_graph(toy, card, timer, tmp_path):
    def gathers(x):
        if card.sync_debug_mode:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        card.synchronize()
        card.work("gathers", 5)
        return 2 * x

    row = run(toy(more={"gathers": gathers}), out=tmp_path, timer=timer).rows[-1]
    assert (row.status, row.timing, row.median_ms, card.sync_debug_mode) == ("ok", "events", 5, 0)
    assert "5 (events)" in (tmp_path / "report.md").read_text()


def test_what_goes_wrong_is_a_row_and_is_not_timed(toy, doubler, card, timer, tmp_path):
    held = []

    def hungry(x):
        y = 2 * x
        held.append(weakref.ref(y))
        raise torch.OutOfMemoryError("no room")

    def uncapturable(x):
        card.synchronize()
        return 2 * x

    def frugal(x):
        assert held[0]() is None, "the failure's memory is still held"
        return 2 * x

    more = {
        "gradient": doubler("gradient", 1, slope=2.001),
        "nan": lambda x: (2 * x).index_fill(0, torch.tensor(3), torch.nan),
        "count": lambda x: (2 * x, x.detach()),
        "raises": lambda x: 1 / 0,
        "hungry": hungry,
        "frugal": frugal,
        "uncapturable": uncapturable,
    }
    rows = by_provider(run(toy(more=more, passes=["forward+backward"]), out=tmp_path, timer=timer))
    assert {name: row.status for name, row in rows.items()} == {
        **dict.fromkeys(["ours", "eager", "frugal"], "ok"),
        **dict.fromkeys(["gradient", "nan", "count"], "wrong"),
        **dict.fromkeys(["raises", "uncapturable"], "failed"),
        "hungry": "out of memory",
    }
    assert all((row.wall_ms is not None) == (row.status == "ok") for row in rows.values())
    assert rows["gradient"].error == pytest.approx(5e-4, rel=1e-2)
    assert rows["raises"].message.startswith("ZeroDivisionError: division by zero (test_timing.py:")
    assert load(tmp_path / "results.json").rows == list(rows.values())


def test_a_lost_device_ends_the_run_and_resuming_skips_the_culprit(toy, card, timer, tmp_path):
    def faulty(x):
        card.is_lost = True
        return 2 * x

    suite = toy(more={"faulty": faulty})
    assert [row.status for row in run(suite, out=tmp_path, timer=timer).rows] == ["not run", "not run", "GPU fault"]
    card.is_lost = False
    assert [row.status for row in run(suite, out=tmp_path, timer=timer, resume=True).rows] == ["ok", "ok", "GPU fault"]


def test_the_call_that_is_checked_is_a_warm_one(toy, timer, tmp_path):
    calls = []

    def wrong_when_replayed(x):
        calls.append(x)
        return (2 if len(calls) < 3 else 3) * x

    assert run(toy(more={"replayed": wrong_when_replayed}), out=tmp_path, timer=timer).rows[-1].status == "wrong"


def test_a_context_surrounds_its_own_provider_only(toy, timer, tmp_path):
    seen = set()

    def watching(name):
        return lambda x: seen.add((name, torch.backends.cuda.matmul.fp32_precision == "tf32")) or 2 * x

    tf32 = suites.load(["linear-fp32"])[0].provider("eager-tf32").context
    more = {"on": Provider(watching("on"), context=tf32), "off": watching("off")}
    run(toy(more=more), out=tmp_path, timer=timer)
    assert seen == {("on", True), ("off", False)}


def test_named_cases_are_compiled_for_their_last_pass(toy, doubler, timer, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)
    monkeypatch.setattr(torch, "compile", lambda function, **given: asked.append(given) or doubler("compile", 0, 2))
    suite = toy(cases=[Case(n=64), Case(n=128, autotune=True)], passes=["forward", "backward"])
    rows = [row for row in run(suite, out=tmp_path, timer=timer).rows if row.provider == "compile"]
    assert [(row.case, row.pass_, row.median_ms) for row in rows] == [("n=128", "backward", 2)]
    options = asked[0]["options"]
    assert options["max_autotune"] and options["triton.enable_persistent_tma_matmul"]
    assert not options.get("triton.cudagraphs")


def test_the_pretend_card_has_the_real_one_s_interface(card):
    used = [name for name in dir(card) if f"cuda.{name}(" in inspect.getsource(timing)]
    assert len(used) == 13
    assert all(callable(getattr(torch.cuda, name)) for name in used)
    assert "stream" in inspect.signature(torch.cuda.graph).parameters


@needs_gpu
def test_a_real_run_times_every_pass(tmp_path):
    results = run(*suites.load(["linear", "pointwise"]), out=tmp_path, cases=["odd 1025", "relu 32x"], compile="none")
    ours = [row for row in results.rows if row.provider in ("tilewise", "eager")]
    assert {(row.status, row.timing) for row in ours} == {("ok", "graph")}
    assert {row.pass_ for row in ours} == {"forward", "backward", "forward+backward"}
    assert all(row.median_ms > 0 and row.host_us > 0 and row.wall_ms > 0 and row.peak_bytes > 0 for row in ours)
