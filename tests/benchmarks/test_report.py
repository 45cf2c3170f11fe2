import copy
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from tilewise.benchmarks import BenchmarkError, Report, load
from tilewise.benchmarks.cli import app
from tilewise.benchmarks.report import pages, tables
from tilewise.benchmarks.report.analysis import Section
from tilewise.benchmarks.report.plots import pictures
from tilewise.benchmarks.report.results import Ceilings, Environment, GoalRecord, Results, Row, SuiteRecord
from tilewise.benchmarks.report.text import printable

CEILINGS = Ceilings(copy_gb_per_s=1000.0, bf16_tflop_per_s=500.0)
AWKWARD = r"$\nope$ | [/red] <b> *x* _y_ ../z"
MARKUP = {"text", "image", "link_open", "link_close", "strong_open", "strong_close"}  # the pages' own


def timed(case, provider, ms, suite="s", **more):
    """`ms` may be a status instead."""
    if isinstance(ms, str):
        return Row(suite, case, "float32", "forward", provider, ms, **more)
    times = {"median_ms": ms, "p20_ms": 0.8 * ms, "p80_ms": 1.25 * ms, "flops": 2e11, "bytes": 9e8}
    return Row(suite, case, "float32", "forward", provider, "ok", **times | more)


def section(**cases):
    """Each case is the times of (ours, eager) or (ours, eager, compile)."""
    providers = ("tilewise", "eager", "compile")
    rows = [timed(case, *pair) for case, times in cases.items() for pair in zip(providers, times, strict=False)]
    return Section(SuiteRecord("s", metric="flops"), rows, Environment("Pretend GPU", ceilings=CEILINGS))


def alone(part):
    return Results(Environment("Pretend GPU", ceilings=part.ceilings), list(part.rows), [part.suite]), part


def goal(at_least, against="best", each=False, slack_us=0.0):
    keys = [[case, "float32", "forward"] for case in "ab"]
    return GoalRecord("the goal", at_least, against, "time", each, slack_us, "tilewise", keys)


def example():
    part = section(a=(1, 4, 2), b=(2, 1))
    part.suite.goals, part.suite.sweep = [goal(1)], "n"
    for row in part.rows:
        row.parameters = {"n": ord(row.case)}
    return Results(Environment("Pretend GPU", {"torch": "2"}, ceilings=CEILINGS), list(part.rows), [part.suite])


@pytest.mark.parametrize(
    ("a", "b", "aim", "status", "evidence"),
    [
        ((1, 8), (1, 2), goal(4, "eager"), "met", "4.00x eager in 2 cases"),
        ((1, 8), (1, 2), goal(4, "eager", each=True), "missed", "at worst 2.00x eager in 2 cases"),
        ((1, 8, 2), (1, 3), goal(2), "met", "2.00x best in 1 case; 3.00x eager in 1 case"),
        ((1, 8, 1), (1, 9), goal(2), "missed", "1.00x best in 1 case; 9.00x eager in 1 case"),
        ((1, 8), (1, 2), goal(2), "not measured", "4.00x eager in 2 cases; nothing was compiled"),
        ((1, 1), (1, 1), goal(2), "missed", "1.00x eager in 2 cases"),
        ((1, 8), ("not run",), goal(2, "eager"), "not measured", "8.00x eager in 1 case, of 2"),
        ((1, 8), ("wrong", 1), goal(2, "eager"), "missed", "wrong or failed in 1 case"),
        ((1, 1), (1, 1), goal(0.9, "copy"), "met", "90% of copy bandwidth in 2 cases"),
        ((0.014, 0.01), (1, 1), goal(0.97, "eager", True, 5), "met", "at worst 1.00x eager in 2 cases"),
        ((0.016, 0.01), (1, 1), goal(0.97, "eager", True, 5), "missed", "at worst 0.62x eager in 2 cases"),
    ],
)
def test_goals(a, b, aim, status, evidence):
    assert section(a=a, b=b).judge(aim) == (status, evidence)


def test_without_a_gpu_no_speed_goal_is_judged():
    part = Section(SuiteRecord("s"), [timed("a", "tilewise", "wrong")], Environment(None))
    assert part.judge(goal(1)) == ("not measured", "")


def test_the_claim_counts_large_cases_and_every_loss_is_listed():
    results = example()
    results.rows += [timed("c", "tilewise", 3, large=False), timed("c", "eager", 1, large=False)]
    results.rows += [timed("a", "eager-tf32", 0.1, comparable=False), timed("a", "tilewise-other", 0.1)]
    assert tables.claim(results).startswith("On Pretend GPU we run at 1.41x (s) the speed of eager PyTorch, and lose 2")
    assert [row[1:] for row in tables.losses(results).rows] == [
        ["c", "forward", "device time", "eager", "0.33x"],
        ["b", "forward", "device time", "eager", "0.50x"],
    ]


def test_throughput_is_plotted_from_zero_to_the_ceiling_with_its_spread():
    (axes,) = pictures.suite(*alone(section(a=(1, 4), b=("wrong", 2)))).axes
    assert [bar.get_width() for bar in axes.patches] == [200, 50, 100]
    assert axes.get_xlim()[0] == 0 and 500 < axes.get_xlim()[1] < 550
    assert list(axes.collections[0].get_segments()[0][:, 0]) == [160, 250]
    assert "tilewise: wrong" in [text.get_text() for text in axes.texts]


def test_the_wall_clock_has_a_panel_of_its_own():
    rows = [timed("a", "tilewise", 1, wall_ms=8), timed("a", "eager", 2, wall_ms=4)]
    part = Section(SuiteRecord("s"), rows, Environment("Pretend GPU"))
    panels = {
        axes.get_xlabel().partition(",")[0]: [bar.get_width() for bar in axes.patches]
        for axes in pictures.suite(*alone(part)).axes
    }
    assert panels == {"device time": [1, 2], "wall clock": [8, 4]}


def test_earlier_passes_have_a_picture_of_their_own():
    rows = [timed("a", "tilewise", 1), replace(timed("a", "tilewise", 3), pass_="backward")]
    run = alone(Section(SuiteRecord("s"), rows, Environment("Pretend GPU")))
    assert [[bar.get_width() for bar in draw(*run).axes[0].patches] for draw in (pictures.passes, pictures.suite)] == [
        [1],
        [3],
    ]


def test_a_sweep_is_a_line_for_each_provider():
    (axes,) = Report(**vars(example())).plot(y="time").axes
    assert [line.get_xydata().tolist() for line in axes.lines] == [[[97, 1], [98, 2]], [[97, 4], [98, 1]], [[97, 2]]]


@pytest.mark.parametrize("gpu", [AWKWARD, None])
def test_names_stay_text_in_tables_plots_and_file_names(tmp_path, gpu):
    names = [AWKWARD, AWKWARD.upper()]
    rows = [
        timed(AWKWARD + "\n" * n, provider, 1 if gpu else "ok", suite, error=1e-3, launches=1, parameters={AWKWARD: n})
        for suite in names
        for n in (0, 1)
        for provider in (AWKWARD, "eager")
    ]
    described = [SuiteRecord(name, AWKWARD, AWKWARD, sweep=AWKWARD) for name in names]
    Results(Environment(gpu), rows, described).save(tmp_path / "my run.json")
    done = CliRunner().invoke(app, ["report", str(tmp_path / "my run.json")], catch_exceptions=False)
    assert done.exit_code == 0 and AWKWARD in done.output

    texts, linked = 0, set()
    for page in tmp_path.rglob("*.md"):
        spans = [token.children for token in MarkdownIt().enable("table").parse(page.read_text()) if token.children]
        texts += sum([(span.type, span.content) for span in found] == [("text", AWKWARD)] for found in spans)
        targets = [span.attrs.get("src") or span.attrs.get("href") for found in spans for span in found]
        assert {span.type for found in spans for span in found} <= MARKUP
        linked |= {(page.parent / unquote(target)).resolve() for target in targets if target}
    assert texts >= 12 and linked == {*tmp_path.rglob("*.png"), *tmp_path.rglob("*.md")} and len(linked) == 4 + 3
    assert all(re.fullmatch(r"my run-((plots|suites)/)?[\w.-]+", str(path.relative_to(tmp_path))) for path in linked)


def of_models(gpu):
    """With a second suite, so that each has a page."""
    rows = []
    for case, moved in (("GPT", 4), ("CNN", 2)):
        for provider, share in {"tilewise": 1, "eager": moved, **({"compile": 1.5} if gpu else {})}.items():
            figures = {"bytes_moved": share * 1e9, "launches": 10, "counted": True, "peak_bytes": 1e9}
            figures = {"wall_ms": share, "peak_bytes": 1e9} if gpu else figures
            rows.append(timed(case, provider, share if gpu else "ok", "models", **figures))
    rows.append(timed("only here", "tilewise", 1 if gpu else "ok", launches=1))
    return Results(Environment(gpu), rows, [SuiteRecord("s", goals=[goal(2)]), SuiteRecord("models")])


def test_without_a_gpu_the_report_leads_with_the_models_and_says_once_what_it_lacks(tmp_path):
    page = pages.write(of_models(None), tmp_path / "results.json").read_text()
    assert page.startswith("# Benchmark report\n\n**A converted model's training step moves 0.25x (GPT) to 0.50x (CNN)")
    assert page.count("not measured") == page.count("Eager is the weaker baseline") == 1
    assert "| GPT | 1 GB | 4 GB | 1 GB | 1 GB | 10 | 10 |" in page and "(plots/_overview.png)" in page
    own = (tmp_path / "suites" / "s.md").read_text()
    assert all(words in own and words not in page for words in ("only here", "the goal"))


def test_on_a_gpu_the_models_have_a_column_for_torch_compile(tmp_path):
    results = of_models("Pretend GPU")
    assert "whole models run at 1.50x the speed of torch.compile (2 timed)" in tables.claim(results)
    page = pages.write(results, tmp_path / "results.json").read_text()
    assert "| wall clock, ms: compile |" in page and "| GPT | 1 | 1.5 | 4 | 1 | 1.5 | 4 | 1 GB |" in page
    assert "weaker baseline" not in page


def test_an_edited_page_of_a_suite_is_never_replaced(tmp_path, no_plots):
    for _ in range(2):
        pages.write(of_models(None), tmp_path / "results.json")
    page = tmp_path / "suites" / "s.md"
    page.write_text(edited := "A note.\n" + page.read_text())
    with pytest.raises(BenchmarkError, match="has been edited"):
        pages.write(of_models(None), tmp_path / "results.json")
    assert page.read_text() == edited


@settings(max_examples=200)
@given(st.text("ab1 .-+)_*`$|[]<>&#~\\!\n", max_size=8))
def test_escaped_text_is_rendered_as_it_is(text):
    tokens = MarkdownIt().enable("strikethrough").parse(pages.escape(text))
    spans = [span for token in tokens for span in token.children or ()]
    assert {span.type for span in spans} <= {"text"}
    assert "".join(span.content for span in spans) == printable(text)


@pytest.fixture
def saved(tmp_path):
    example().save(tmp_path / "results.json")
    return tmp_path / "results.json"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "is damaged, or is not a result file"),
        (lambda text: "[]", 'no "format" number'),
        (lambda text: text.replace('"format": 3', '"format": 4'), "has format 4, but this version reads format 3"),
        (lambda text: text.replace('"median_ms": 4', '"median_ms": "4"'), r'rows\[1\].median_ms must be .* but is "4"'),
        (lambda text: text.replace('"median_ms": 4', '"median_ms": NaN'), "must be a finite number"),
        (lambda text: text.replace('"median_ms": 4', '"median_ms": 40'), "percentiles out of order"),
        (lambda text: text.replace('"pass"', '"step"'), r'rows\[0\] has no "pass"'),
        (lambda text: text.replace('"compile"', '"eager"'), "appears more than once"),
        (lambda text: text.replace('"Pretend GPU"', "null"), "has a time, but environment.gpu is null"),
    ],
)
def test_a_bad_file_gets_a_clear_error_and_nothing_is_written(saved, damage, message):
    saved.write_text(damage(saved.read_text()))
    done = CliRunner().invoke(app, ["report", str(saved)], catch_exceptions=False)
    assert done.exit_code == 2 and re.search(message, done.output)
    assert list(saved.parent.iterdir()) == [saved]


def test_any_one_changed_value_is_refused_or_reported(saved, no_plots):
    whole = json.loads(saved.read_text())
    owners = [(), ("environment",), ("environment", "ceilings"), ("rows", 0), ("suites", 0), ("suites", 0, "goals", 0)]

    def at(data, path):
        return at(data[path[0]], path[1:]) if path else data

    accepted = 0
    for path in owners:
        for name in at(whole, path):
            for value in (None, 0, "", [], [[]], {}):
                data = copy.deepcopy(whole)
                at(data, path)[name] = value
                saved.write_text(json.dumps(data))
                try:
                    results = load(saved)
                except BenchmarkError:
                    continue
                accepted += pages.write(results, saved).exists()
    assert accepted > 40


def test_a_file_saved_by_another_tool_reads_the_same(saved):
    data = json.loads(saved.read_text()) | {"note": "unknown fields are ignored"}
    saved.write_text(json.dumps(data, indent=2), encoding="utf-16", newline="\r\n")
    assert vars(load(saved)) == vars(example())


def test_redrawing_spares_another_run_s_report(saved, tmp_path, no_plots):
    other = tmp_path / "other"
    assert CliRunner().invoke(app, ["report", str(tmp_path), "--out", str(other)]).exit_code == 0
    assert "| s | the goal | device time | met |" in (other / "report.md").read_text()
    (other / "results.json").write_text("{}")
    assert "holds another run" in CliRunner().invoke(app, ["report", str(saved), "--out", str(other)]).output


@pytest.mark.parametrize("name", ["report.md", "plots/s.png"])
def test_a_file_that_we_did_not_draw_is_never_replaced(saved, tmp_path, name):
    theirs = tmp_path / "notes" / name
    theirs.parent.mkdir(parents=True)
    theirs.write_text("# Benchmark report\n\nMy own.")
    done = CliRunner().invoke(app, ["report", str(saved), "--out", str(tmp_path / "notes")])
    assert done.exit_code == 2 and f"{theirs} was not drawn by tilewise" in done.output
    assert [path.read_text() for path in (tmp_path / "notes").rglob("*.*")] == ["# Benchmark report\n\nMy own."]


@pytest.mark.parametrize("is_comparison", [False, True])
def test_our_own_page_is_replaced_until_it_is_edited(saved, tmp_path, is_comparison, no_plots):
    command = ["report", str(saved), *[str(saved)] * is_comparison]
    assert [CliRunner().invoke(app, command).exit_code for _ in range(2)] == [0, 0]
    (page,) = tmp_path.glob("*.md")
    for edited in (page.read_text() + "A note.", page.read_text().replace("\n\n##", "\n\nA note.\n\n##")):
        page.write_text(edited)
        assert CliRunner().invoke(app, command).exit_code == 2 and page.read_text() == edited


def test_a_run_of_format_1_opens_whole_and_is_drawn_again(tmp_path):
    shutil.copytree(Path(__file__).with_name("format-1"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "plots").mkdir()
    (tmp_path / "plots" / "old.png").write_bytes(b"drawn without our name")
    then = json.loads((tmp_path / "results.json").read_text())
    load(tmp_path / "results.json").save(tmp_path / "again.json")
    now = json.loads((tmp_path / "again.json").read_text())

    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[key], value) for key, value in old.items())
        return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old

    assert (then.pop("format"), now["format"]) == (1, 3) and holds(now, then)
    assert CliRunner().invoke(app, ["report", str(tmp_path)], catch_exceptions=False).exit_code == 0
    assert "| old | 2x eager | device time | met | 2.00x eager in 1 case |" in (tmp_path / "report.md").read_text()
    assert (tmp_path / "plots" / "old.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_of_format_2_keeps_the_counts_of_its_small_cases(tmp_path):
    shutil.copytree(Path(__file__).with_name("format-2"), tmp_path, dirs_exist_ok=True)
    assert CliRunner().invoke(app, ["report", str(tmp_path)], catch_exceptions=False).exit_code == 0
    page, own = (tmp_path / "report.md").read_text(), (tmp_path / "suites" / "depthwise.md").read_text()
    assert "| latency | 1 | 0.67x | 1.00x |" in page and "| tilewise | 4 | 12.4 kB |" in own
    assert "eager is PyTorch on the CPU" in page and "Full-size" not in page and "in 2 of 2 checks" in page
    assert (tmp_path / "plots" / "latency.png").exists()
