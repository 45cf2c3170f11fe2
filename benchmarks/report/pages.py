"""The Markdown report, drawn from a result file alone."""

import re
import zlib
from pathlib import Path
from urllib.parse import quote

from tilewise.benchmarks.report import comparison, tables
from tilewise.benchmarks.report.analysis import sections
from tilewise.benchmarks.report.results import FILE_NAME, BenchmarkError, Environment, Results, replace_file

_TIMED = (
    "Every result was checked against float64 before it was timed. Device time is the median of interleaved CUDA "
    "graph replays on cold inputs, and whiskers span the 20th to the 80th percentile. A time marked (events) is of a "
    "provider that waits for the device and cannot be captured, so it includes the host's share. The wall clock "
    "times ordinary calls until the device has finished them, which is what an eager program waits for. Throughput "
    "counts useful work only. Dashed lines are the measured ceilings, and a short one is what memory allows that case."
)
_COUNTED = """## How this was counted

Full-size cases ran on meta tensors, which have shapes and no values. None of these figures is a speed.

- **Ours** are the launches that an H100 would get, with its tiles. Where a case has zero rows, it states their share.
- **Eager** is PyTorch's operators as CUDA runs them. Attention, dropout and RMSNorm are fused. A convolution is \
cuDNN's: one launch for each gradient, another for the bias, and transposes unless it is channels-last. Norms, pooling \
and losses take the passes of their CUDA kernels. Any other operator is one launch. Memsets and scratch memory are free.
- **Bytes moved** are each operand of each launch once, on both sides, as if the cache served every second read within \
a launch and none between launches.
- **Multiplies** are those of matrix products, attention and all but depthwise convolutions. Ours include the padding \
of tiles, and a float32 product counts as its three or six 16-bit ones, which run on far faster units. Eager's have no \
padding, since cuBLAS and cuDNN do not show their tiles.
- **The least** is the work that the suite declares. Where it declares none, as for whole models, it is that of \
eager's products, convolutions and attention, with everything else fused into them.
- **Busy SMs** is the share of an H100's 132 that have a tile to work on, over the waves of our products.
- **Peak memory** is the most that a pass holds at once, beyond its inputs. **Saved** is what autograd keeps for \
backward, except parameters."""
_INTERPRETED = (  # a result file of format 1 or 2
    "Our kernels ran with the tiles that an H100 would get, and eager is PyTorch on the CPU. Each of its operators "
    "counts as one launch that moves each operand once, which is the least that a GPU could do. Our bytes count every "
    "load, also of tiles that a cache would serve, and our multiplies every tile product with its padding, also the "
    "several 16-bit ones that make a float32 product. None of these figures is a speed."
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
_SEAL = "<!-- Drawn by tilewise, which replaces this page only while it is unedited: {:08x} -->\n"
# How a report and a comparison began when the result file had format 1, and pages had no seal.
_UNSEALED = re.compile(
    r"# Benchmark report\n\n\*\*.*\*\*\n\nSet-up: |# From .* to .*\n\n\*\*(Our speed|None of our rows|Speed was not)"
)


def page_of(source: Path, folder: Path | None = None) -> Path:
    """Named after the result file, so that the reports of several can share a folder."""
    return (folder or source.parent) / ("report.md" if source.name == FILE_NAME else f"{source.stem}-report.md")


def write(results: Results, source: Path, folder: Path | None = None) -> Path:
    """Write the page and its plots beside `source`, the result file, or in `folder`. Returns the page."""
    from tilewise.benchmarks.report import plots  # matplotlib takes a second to import

    page = page_of(source, folder)
    pictures: dict[str, bytes] = {}

    def picture(name: str, text: str, drawn: "plots.Plot | None") -> list[str]:
        if drawn is None:
            return []
        link = f"{page.stem.removesuffix('report')}plots/{name}.png"
        pictures[link] = drawn.png()
        return [f"![{escape(text)}]({quote(link)})"]

    gpu = results.environment.gpu
    blocks = ["# Benchmark report", f"**{escape(tables.claim(results))}**", escape(_setup(results.environment))]
    blocks += [*picture("_overview", "Every suite against eager", plots.overview(results))]
    blocks += [_table(tables.summary(results)), tables.summary_note(results)]
    is_counted = any(row.counted for row in results.rows)
    blocks += [_TIMED if gpu else "" if is_counted else _INTERPRETED, _ERROR]
    if roofline := picture("_roofline", "Roofline", plots.roofline(results)):
        blocks += ["## Roofline", *roofline, _ROOFLINE]
    if (failures := tables.failures(results)).rows:
        blocks += ["## Wrong, failed or unchecked", _table(failures)]
    if (goals := tables.goals(results)).rows:
        blocks += ["## Goals", _table(goals)]
    losses = tables.losses(results)
    blocks += ["## Where we lose", _table(losses) if losses.rows else "In none of the cases that were measured."]
    blocks += [_COUNTED] if is_counted else []
    for part in sections(results):
        name = part.suite.name
        blocks += [f"## {escape(name)}", escape(part.suite.description)]
        blocks += picture(file_name(name), name, plots.suite(results, part))
        blocks += picture(f"{file_name(name)}.sweep", f"{name} by {part.suite.sweep}", plots.sweep(results, part))
        blocks += [_table(tables.details(part))]
    return _publish(page, blocks, pictures)


def write_comparison(compared: comparison.Comparison, before: Path, after: Path, folder: Path | None = None) -> Path:
    """Write a page and its plot beside `after`, or in `folder`, named after both runs. Returns the page."""
    from tilewise.benchmarks.report import plots

    names = [path.resolve().parent.name if path.name == FILE_NAME else path.stem for path in (before, after)]
    page = (folder or after.parent) / f"{file_name(names[0])}-to-{file_name(names[1])}.md"
    pictures = {}
    blocks = [f"# From {escape(names[0])} to {escape(names[1])}", f"**{escape(comparison.claim(compared))}**"]
    if drawn := plots.changes(compared):
        pictures[f"{page.stem}.png"] = drawn.png()
        blocks += [f"![What changed]({page.stem}.png)"]
    blocks += [_table(comparison.summary(compared)), _COMPARED]
    for title, table, otherwise in (
        ("Set-up", comparison.setups(compared), "The same in both runs."),
        ("Changes", comparison.changes(compared), "None beyond noise."),
        ("Goals whose verdict changed", comparison.goals(compared), ""),
        ("Not compared", comparison.unmatched(compared), ""),
    ):
        if table.rows or otherwise:
            blocks += [f"## {title}", _table(table) if table.rows else otherwise]
    return _publish(page, blocks, pictures)


def _publish(page: Path, blocks: list[str], pictures: dict[str, bytes]) -> Path:
    """Write nothing if that would replace a file which we did not draw, or a page that has been edited."""
    before = page.read_text("utf-8", errors="replace") if page.exists() else None
    body, seal, _ = (before or "").rpartition(_SEAL.partition("{")[0])
    is_unsealed = not seal and _UNSEALED.match(before or "")
    foreign = [] if before in (None, _sealed(body)) or is_unsealed else [page]
    for link in pictures:
        path = page.parent / link
        if path.exists() and b"Software\0tilewise" not in path.read_bytes():
            foreign += [] if is_unsealed and f"({quote(link)})" in str(before) else [path]
    if foreign:
        raise BenchmarkError(
            f"{foreign[0]} was not drawn by tilewise, or has been edited: move it away, or draw the report "
            "elsewhere with `tilewise report RUN --out DIR`"
        )
    text = _sealed("\n\n".join(filter(None, blocks)) + "\n\n")
    for link, content in {**pictures, page.name: text.encode(errors="replace")}.items():
        (page.parent / link).parent.mkdir(parents=True, exist_ok=True)
        replace_file(page.parent / link, content)
    return page


def _sealed(text: str) -> str:
    return text + _SEAL.format(zlib.crc32(text.encode(errors="replace")))


def escape(text: str) -> str:
    """One line that Markdown shows as it is."""
    line = re.sub(r"[\\`*\[\]<>|$&~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", tables.printable(text))
    return re.sub(r"^(\d*)([-+.)])(?=[ -]|$)", r"\1\\\2", line)  # the start of a list or a rule


def file_name(text: str) -> str:
    """Safe anywhere, and different for different texts."""
    safe = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:60]
    return safe if safe == text else f"{safe or 'suite'}-{zlib.crc32(ascii(text).encode()):08x}"


def _setup(environment: Environment) -> str:
    parts = [environment.gpu or "no GPU", *(f"{name} {version}" for name, version in environment.versions.items())]
    parts += [f"commit {environment.commit}"] * bool(environment.commit) + [environment.date] * bool(environment.date)
    text = f"Set-up: {', '.join(parts)}."
    if environment.flags:
        text += f" Flags: {', '.join(f'{name}={value}' for name, value in environment.flags.items())}."
    if ceilings := environment.ceilings:
        text += f" Measured ceilings: {ceilings.copy_gb_per_s:,.0f} GB/s for a copy, and"
        text += f" {ceilings.bf16_tflop_per_s:,.0f} TFLOP/s for a large bfloat16 product."
    return text


def _table(table: tables.Table) -> str:
    rule = ["---" if i < table.text_columns else "--:" for i in range(len(table.headings))]
    lines = [table.headings, rule, *([escape(cell) for cell in row] for row in table.rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
