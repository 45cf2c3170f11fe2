"""Two runs side by side, and the roofline."""

import pytest
from typer.testing import CliRunner

from tilewise.benchmarks import BenchmarkError
from tilewise.benchmarks.cli import app
from tilewise.benchmarks.report import comparison
from tilewise.benchmarks.report.plots import pictures
from tilewise.benchmarks.report.results import Ceilings, Environment, Results, Row, SuiteRecord


def row(case, provider="tilewise", status="ok", **figures):
    return Row("s", case, "float32", "forward", provider, status, **figures)


def timed(case, ms, provider="tilewise", spread=1.01):
    return row(case, provider, median_ms=ms, p20_ms=ms / spread, p80_ms=ms * spread, flops=2e11, bytes=1e9)


def run(*rows, gpu="Pretend GPU", commit="a"):
    ceilings = Ceilings(1000.0, 500.0) if gpu else None
    return Results(Environment(gpu, commit=commit, ceilings=ceilings), list(rows), [SuiteRecord("s")])


def test_only_a_change_beyond_the_noise_counts_and_the_worst_comes_first():
    before = run(*(timed(case, 4) for case in ("faster", "slower", "noisy", "broken", "gone")), timed("a", 1, "eager"))
    after = run(
        *(timed("faster", 1), timed("slower", 8), timed("noisy", 5, spread=1.3), row("broken", status="wrong")),
        timed("a", 1.25, "eager"),
        commit="b",
    )
    compared = comparison.compare(before, after)
    assert [[line[1], *line[5:]] for line in comparison.changes(compared).rows] == [
        ["broken", "status", "ok", "wrong", "-"],
        ["slower", "device time", "4 ms", "8 ms", "2.00x"],
        ["faster", "device time", "4 ms", "1 ms", "0.25x"],
    ]
    claim = comparison.claim(compared)
    assert "is 1.17x what it was" in claim and "1 faster, 1 slower and 1 within noise" in claim
    assert "changed, is 0.80x. Newly wrong or failed: 1." in claim
    assert comparison.setups(compared).rows == [["commit", "a", "b"]]
    assert [(row.case, why) for row, why in compared.unmatched] == [("gone", "only before")]


def test_the_command_compares_runs_without_timings(tmp_path):
    for name, launches, saved in (("old", 3, 4096), ("new", 2, 0)):
        (tmp_path / name).mkdir()
        run(row("a", launches=launches, saved_bytes=saved), gpu=None).save(tmp_path / name / "results.json")
    done = CliRunner().invoke(app, ["report", str(tmp_path / "old"), str(tmp_path / "new")], catch_exceptions=False)
    assert done.exit_code == 0 and "Speed was not compared" in done.output
    page = (tmp_path / "new" / "old-to-new.md").read_text()
    assert "| launches | 3 | 2 | 0.67x |" in page and "| saved for backward | 4.1 kB | 0 B | 0.00x |" in page
    assert (tmp_path / "new" / "old-to-new.png").read_bytes().startswith(b"\x89PNG")


def test_cases_that_share_only_a_name_are_not_compared():
    with pytest.raises(BenchmarkError, match="no measured row in common"):
        comparison.compare(run(row("a", parameters={"n": 1})), run(row("a", parameters={"n": 2})))


def test_the_roofline_is_drawn_from_the_stored_ceilings():
    roof, point = pictures.roofline(run(timed("a", 2), row("b", status="wrong"))).axes[0].lines
    assert roof.get_xydata().tolist() == [[100, 100], [500, 500], [1000, 500]]
    assert point.get_xydata().tolist() == [[200, 100]]
    assert pictures.roofline(run(row("a", flops=1.0, bytes=1.0), gpu=None)) is None
