"""The Markdown report, drawn from a result file alone: a page of findings, and a page of rows for each suite."""

import os
import re
from pathlib import Path
from urllib.parse import quote

from tilewise.benchmarks.report import comparison, files, tables
from tilewise.benchmarks.report.analysis import Section, sections, whole_models
from tilewise.benchmarks.report.files import file_name
from tilewise.benchmarks.report.plots import pictures
from tilewise.benchmarks.report.plots.style import Plot
from tilewise.benchmarks.report.results import FILE_NAME, Environment, Results
from tilewise.benchmarks.report.text import Table, printable

_TIMED = (
    "Every result was checked against float64 before it was timed. Device time is the median of interleaved CUDA "
    "graph replays on cold inputs, and whiskers span the 20th to the 80th percentile. A time marked (events) is of a "
    "provider that waits for the device and cannot be captured, so it includes the host's share. The wall clock "
    "times ordinary calls until the device has finished them, which is what an eager program waits for. Throughput "
    "counts useful work only, and dashed lines are the measured ceilings. torch.compile has max-autotune, except on "
    "whole models, where it has its default mode."
)
_COUNTED = """Full-size cases ran on meta tensors, which have shapes and no values. Small ones were checked in \
Triton's interpreter. Our launches are those that an H100 would get, and eager's are PyTorch's operators as CUDA \
runs them.

- **Bytes moved** are each operand of each launch once, as if the cache served every second read within a launch.
- **Multiplies** are those of matrix products, attention and all but depthwise convolutions. Only ours include the \
padding of tiles, and count a float32 product as its three or six 16-bit ones, which run on far faster units.
- **The least** is the work that the suite declares, or else eager's products with everything else fused into them.
- **Busy SMs** is the share of an H100's 132 that have a tile to work on, over the waves of our products.
- **Peak memory** is the most that a pass holds at once, beyond its inputs. **Saved** is what autograd keeps for \
backward, except parameters."""
_INTERPRETED = (  # a result file of format 1 or 2
    "Our kernels ran with the tiles that an H100 would get, and eager is PyTorch on the CPU. Each of its operators "
    "counts as one launch that moves each operand once, which is the least that a GPU could do. Our bytes count every "
    "load, also of tiles that a cache would serve, and our multiplies every tile product with its padding, also the "
    "several 16-bit ones that make a float32 product."
)
_ERROR = "Error is the largest difference from float64 over the largest magnitude, in the worst result or gradient."
_ROOFLINE = (
    "Each point is a case's last pass, placed by its declared FLOPs and least bytes. The roof is the measured copy "
    "bandwidth and bfloat16 product. float32 cannot reach its flat part, and skipping zero rows may pass it."
)
_COMPARED = (
    "Ratios are after over before, so less is better, and a suite's are geometric means over our rows. A time has "
    "changed if the two runs' 20th to 80th percentiles do not overlap and the medians differ by over 2% (on the host "
    "and by the wall clock, 10%). An error has changed if it doubled or halved, peak memory from 1%, and a count by "
    "any amount."
)


class _Page:
    def __init__(self, path: Path, title: str) -> None:
        self.path, self.blocks = path, [f"# {escape(title)}"]
        self.pictures: dict[Path, bytes] = {}

    def add(self, *blocks: str | Table) -> None:
        """Strings are taken as Markdown, so escape a user's text first. Empty ones are skipped."""
        self.blocks += [_markdown(block) if isinstance(block, Table) else block for block in blocks if block]

    def add_table(self, title: str, table: Table, otherwise: str = "") -> None:
        if table.rows or otherwise:
            self.add(f"## {title}", table if table.rows else otherwise)

    def add_picture(self, path: Path, title: str, drawn: Plot | None) -> None:
        if drawn is not None:
            self.pictures[path] = drawn.png()
            self.add(f"!{self.link(title, path)}")

    def link(self, title: str, path: Path) -> str:
        return f"[{escape(title)}]({quote(os.path.relpath(path, self.path.parent))})"

    def contents(self) -> dict[Path, bytes]:
        return self.pictures | {self.path: files.sealed("\n\n".join(self.blocks) + "\n\n")}


def write(results: Results, source: Path, folder: Path | None = None) -> Path:
    """Write the pages and their plots beside `source`, the result file, or in `folder`. Returns the first page."""
    report = _Page(files.page_of(source, folder), "Benchmark report")
    plots, is_timed = files.beside(report.path, "plots"), results.environment.gpu is not None
    report.add(f"**{escape(tables.claim(results))}**", "" if is_timed else tables.WEAKER_BASELINE)
    if models := whole_models(results):
        report.add("## Whole models")
        report.add_picture(plots / "_overview.png", "A training step of each model", pictures.overview(results, models))
        report.add(tables.models(models))
    report.add_table("Wrong, failed or unchecked", tables.failures(results))
    report.add("## Suites", tables.summary(results), tables.summary_note(results))

    contents: dict[Path, bytes] = {}
    parts = sections(results)
    for section in parts:
        name, page = section.suite.name, report  # a lone suite needs no page of its own
        if len(parts) > 1:
            page = _Page(files.beside(report.path, "suites") / f"{file_name(name)}.md", name)
            page.add(f"A part of {page.link('the report', report.path)}, which has the method and the set-up.")
            report.add(f"- {report.link(name, page.path)}: {escape(section.suite.description)}")
        page.add(escape(section.suite.description))
        for suffix, draw in (("", pictures.suite), (".passes", pictures.passes), (".sweep", pictures.sweep)):
            page.add_picture(plots / f"{file_name(name)}{suffix}.png", name, draw(results, section))
        page.add(tables.details(section), _goals_for_a_gpu(section))
        contents |= page.contents()

    goals = tables.goals(results)
    report.add_table("Goals", goals._replace(rows=[row for row in goals.rows if is_timed or row[-1]]))
    report.add_table("Where we lose", tables.losses(results), "In none of the cases that were measured.")
    if roofline := pictures.roofline(results):
        report.add("## Roofline", _ROOFLINE)
        report.add_picture(plots / "_roofline.png", "Roofline", roofline)
    method = _TIMED if is_timed else _COUNTED if any(row.counted for row in results.rows) else _INTERPRETED
    report.add("## Method", method, _ERROR, escape(_setup(results.environment)))
    files.write_report(contents | report.contents(), report.path)
    return report.path


def write_comparison(compared: comparison.Comparison, before: Path, after: Path, folder: Path | None = None) -> Path:
    """Write a page and its plot beside `after`, or in `folder`, named after both runs. Returns the page."""
    old, new = (path.resolve().parent.name if path.name == FILE_NAME else path.stem for path in (before, after))
    page = _Page((folder or after.parent) / f"{file_name(old)}-to-{file_name(new)}.md", f"From {old} to {new}")
    page.add(f"**{escape(comparison.claim(compared))}**")
    page.add_picture(page.path.with_suffix(".png"), "What changed", pictures.changes(compared))
    page.add(comparison.summary(compared), _COMPARED)
    page.add_table("Set-up", comparison.setups(compared), "The same in both runs.")
    page.add_table("Changes", comparison.changes(compared), "None beyond noise.")
    page.add_table("Goals whose verdict changed", comparison.goals(compared))
    page.add_table("Not compared", comparison.unmatched(compared))
    files.write_report(page.contents(), page.path)
    return page.path


def escape(text: str) -> str:
    """One line that Markdown shows as it is."""
    line = re.sub(r"[\\`*\[\]<>|$&~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
    return re.sub(r"^(\d*)([-+.)])(?=[ -]|$)", r"\1\\\2", line)  # the start of a list or a rule


def _goals_for_a_gpu(section: Section) -> str:
    waiting = [escape(goal.text) for goal in section.suite.goals if not section.judge(goal).evidence]
    return "\n- ".join(["Goals that this run could not judge:\n", *waiting]) if waiting and not section.timed else ""


def _setup(environment: Environment) -> str:
    parts = [environment.gpu or "no GPU", *(f"{name} {version}" for name, version in environment.versions.items())]
    parts += filter(None, [environment.commit and f"commit {environment.commit}", environment.date])
    text = f"Set-up: {', '.join(parts)}."
    if environment.flags:
        text += f" Flags: {', '.join(f'{name}={value}' for name, value in environment.flags.items())}."
    if environment.ceilings:
        text += f" Measured ceilings: {environment.ceilings.in_words()}."
    return text


def _markdown(table: Table) -> str:
    rule = ["---" if i < table.text_columns else "--:" for i in range(len(table.headings))]
    headings, *rows = ([escape(cell) for cell in row] for row in (table.headings, *table.rows))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, rule, *rows))
