"""The tables and sentences that the terminal and the Markdown report share, as plain text."""

from collections.abc import Iterator, Mapping
from statistics import geometric_mean

from tilewise.benchmarks.report import quantities
from tilewise.benchmarks.report.analysis import Section, problems, sections, whole_models
from tilewise.benchmarks.report.quantities import QUANTITIES
from tilewise.benchmarks.report.results import IDENTITY, Results, Row
from tilewise.benchmarks.report.text import NOT_TIMED, Table, error, number, plural, printable, times

_COUNTS = ("launches", "moved", "multiplies", "peak", "saved")
_COUNT_MARGIN, _ERROR_MARGIN = 1.1, 2.0  # times eager's, above which a count or an error is listed as a loss
_LEAST_BUSY = 0.85  # the share of busy SMs below which a case is listed as a loss
WEAKER_BASELINE = "Eager is the weaker baseline: torch.compile fuses much of what we do, and is measured only on a GPU."


def claim(results: Results) -> str:
    """The headline: what the run found, and then what it did not measure."""
    ours = [row for found in sections(results) for row in found.rows if found.is_ours(row.provider)]
    ran = [row for row in ours if row.status not in ("not run", "reference")]
    # A row that fails before its check has not passed it. One that is only counted has no check.
    checks = [r for r in ran if r.error is not None or r.status == "wrong" or (r.status != "ok" and not r.counted)]
    sentences = list(_timed_findings(results) if results.environment.gpu else _counted_findings(results, ran))
    if uncounted := sum(row.status not in ("ok", "wrong") and row.counted and row.error is None for row in ran):
        sentences.append(f"Counting failed in {plural(uncounted, 'row')}.")
    right = f"Our results agree with float64 in {sum(row.status == 'ok' for row in checks)} of {len(checks)} checks."
    sentences.append(right if checks else "No result was checked.")
    if references := sum(row.status == "reference" for row in ours):
        sentences.append(
            f"Left out: {plural(references, 'row')} in which the reference ran in the place of the kernels."
        )
    if by_pytorch := sum(row.by_pytorch for row in ran):
        sentences.append(f"In {by_pytorch} of our {plural(len(ran), 'row')}, a product or convolution was PyTorch's.")
    if waiting := sum(row.status == "not run" for row in results.rows):
        sentences.append(f"The run is incomplete: {waiting} of its {len(results.rows)} rows were not run.")
    return printable(" ".join(sentences if results.environment.gpu else [*sentences, NOT_TIMED]))


def _counted_findings(results: Results, ours: list[Row]) -> Iterator[str]:
    if models := whole_models(results):
        moved, peak = ({models.label(key): x for key, x in models.shares(name).items()} for name in ("moved", "peak"))
        if moved and peak:
            yield f"A converted model's training step moves {_span(moved)} the bytes of eager PyTorch's,"
            yield f"in {_span(peak)} its peak memory."
    if cases := {row.identity[:3] for row in ours if row.counted and row.launches is not None}:
        yield f"The work of {plural(len(cases), 'case')} was counted, as an H100 would run it."


def _timed_findings(results: Results) -> Iterator[str]:
    def speeds_and_losses(by_wall: bool) -> tuple[str, int]:
        clocks = {found: "wall" if by_wall else found.clock for found in sections(results)}
        ratios = {found.suite.name: found.speedups("eager", clock) for found, clock in clocks.items()}
        means = {name: geometric_mean(its) for name, its in ratios.items() if its}
        return _span(means), sum(len(found.losses(clock)) for found, clock in clocks.items())

    yield f"On {results.environment.gpu}"
    speeds, losses = speeds_and_losses(by_wall=False)
    found = f"we run at {speeds} the speed of eager PyTorch, and lose {plural(losses, 'timed comparison')}."
    yield found if speeds else "no large case was timed."
    speeds, losses = speeds_and_losses(by_wall=True)
    if speeds:
        yield f"By the wall clock, which counts the host too, we run at {speeds}, and lose {losses}."
    if (models := whole_models(results)) and (ratios := models.speedups("compile", "wall")):
        yield f"By that clock, whole models run at {_mean(ratios)} the speed of torch.compile ({len(ratios)} timed)."


def _span(ratios: Mapping[str, float]) -> str:
    """The least and the greatest ratio with their names, as "0.37x (Llama) to 1.33x (BERT)"."""
    names = sorted(ratios, key=ratios.__getitem__)
    return " to ".join(f"{times(ratios[name])} ({name})" for name in dict.fromkeys(names[:1] + names[-1:]))


def _mean(ratios: list[float]) -> str:
    return times(geometric_mean(ratios) if ratios else None)


def models(section: Section) -> Table:
    """A line for each model, with a column for each cost of ours and of each baseline."""
    providers = [section.suite.subject, *["compile"] * section.timed, "eager"]
    columns = [(QUANTITIES[name], provider) for name in quantities.costs(section) for provider in providers]
    rows = [
        [section.label(key), *(cost.cell(section, section.row(key, provider)) for cost, provider in columns)]
        for key in section.summarised
    ]
    return Table(["model", *(f"{cost.label}: {provider}" for cost, provider in columns)], rows, 1)


def summary(results: Results) -> Table:
    """A line for each suite, with its geometric means."""
    lines = [_summary_of(section) for section in sections(results)]
    return Table(list(lines[0]), [list(line.values()) for line in lines], 1)


def _summary_of(section: Section) -> dict[str, str]:
    line = {"suite": section.suite.name, "cases": str(len(section.summarised))}
    for prefix, clock in (("", section.clock), ("wall ", "wall")) if section.timed else ():
        for against in ("eager", "best"):
            ratios = section.speedups(against, clock)
            line[f"{prefix}against {against}"] = f"{_mean(ratios)} in {len(ratios)}" if ratios else "-"
    for name in ("peak", "saved") if section.timed else _COUNTS:
        line[QUANTITIES[name].title] = _mean(list(section.shares(name).values()))
    errors = zip(*section.pairs("error", section.last_passes).values(), strict=True)
    return line | {"largest error": " / ".join(error(max(its)) for its in errors) or "-"}


def summary_note(results: Results) -> str:
    note = "Ratios are geometric means over the last pass of the large cases. Errors are ours / eager's. "
    if results.environment.gpu is None:
        return note + "Counts are ours over eager's, so less is better."
    return note + (
        "Speeds are by graph replay (by host time, where that is the suite's subject) and by the wall clock, over the "
        "stated number of cases. Best is the faster of eager and torch.compile. Memory is ours over eager's."
    )


def goals(results: Results) -> Table:
    rows = [
        [section.suite.name, goal.text, QUANTITIES[goal.of].title, *section.judge(goal)]
        for section in sections(results)
        for goal in section.suite.goals
    ]
    return Table(["suite", "goal", "by", "verdict", "evidence"], rows, 5)


def failures(results: Results) -> Table:
    """The rows that are wrong or failed, and those that passed with a remark."""
    found = problems(results) + [row for row in results.rows if row.status == "ok" and row.message]
    rows = [[*row.identity, row.status, row.message] for row in found]
    return Table([*IDENTITY, "status", "why"], rows, 7)


def losses(results: Results) -> Table:
    """With a GPU, where we are slower. Without one, where we take clearly more of something than eager does."""
    if results.environment.gpu is None:
        rows = [[section.suite.name, *loss] for section in sections(results) for loss in _counted_losses(section)]
        return Table(["suite", "in", "worst case", "ours", "eager's", "cases lost"], rows, 3)
    rows = [
        [section.suite.name, section.label(key), key[2], QUANTITIES[clock].title, ratio.against, times(ratio.value)]
        for section in sections(results)
        for clock in (section.clock, "wall")
        for key, ratio in section.losses(clock)
    ]
    return Table(["suite", "case", "pass", "by", "to", "our speed"], rows, 5)


def _counted_losses(section: Section) -> Iterator[list[str]]:
    """A line for each quantity in which some case loses, with the worst such case."""
    for name in (*_COUNTS, "error"):
        keys, margin = (section.last_passes, _ERROR_MARGIN) if name == "error" else (section.summarised, _COUNT_MARGIN)
        pairs, quantity = section.pairs(name, keys), QUANTITIES[name]
        if lost := {key: eager / ours for key, (ours, eager) in pairs.items() if ours > margin * eager}:
            worst, how_many = min(lost, key=lost.__getitem__), f"{len(lost)} of {len(pairs)}"
            yield [quantity.title, section.label(worst), *map(quantity.show, pairs[worst]), how_many]
    busy = {key: share for key in section.summarised if (share := section.value(key, "busy"))}
    if idle := sum(share < _LEAST_BUSY for share in busy.values()):
        worst = min(busy, key=busy.__getitem__)
        yield ["busy SMs", section.label(worst), f"{busy[worst]:.0%}", "-", f"{idle} of {len(busy)}"]


def details(section: Section) -> Table:
    """A line for each row of the suite. One that is not ok shows only its status and its error."""
    throughput, lines = {quantities.speed(section)} - {"time"}, []
    for key, group in section.groups.items():
        for i, row in enumerate(group.values()):
            columns = _timed_cells(section, row, *throughput) if section.timed else _counted_cells(section, row)
            cells = list(columns.values())
            if row.status != "ok":
                cells = [row.status, *[""] * (len(cells) - 2), error(row.error) if row.error else ""]
            lines.append([*(("", "") if i else (section.label(key), row.pass_)), row.provider, *cells])
    return Table(["case", "pass", "provider", *columns], lines, 3)


def _counted_cells(section: Section, row: Row) -> dict[str, str]:
    def over(count: int | None, least: int | None) -> str:
        return times(count / least if count is not None and least else None)

    return {
        **_cells(section, row, "launches", "moved"),
        "bytes over least": over(row.bytes_moved, row.least_bytes),
        **_cells(section, row, "multiplies"),
        "multiplies over least": over(row.multiplies, row.least_multiplies),
        **_cells(section, row, "busy", "peak", "saved", "error"),
    }


def _timed_cells(section: Section, row: Row, *throughput: str) -> dict[str, str]:
    speed, wall = (section.ratio(row.key, "eager", clock, row.provider) for clock in (section.clock, "wall"))
    remark = " (events)" if row.timing == "events" else ""
    return {
        "device time, ms": "no launch" if row.timing == "empty" else number(row.median_ms) + remark,
        "20th to 80th": f"{number(row.p20_ms)} to {number(row.p80_ms)}" if row.median_ms else "-",
        **_cells(section, row, *throughput, "host", "wall"),
        f"{'host ' * (section.clock == 'host')}speed against eager": times(speed.value if speed else None),
        "wall against eager": times(wall.value if wall else None),
        **_cells(section, row, "peak", "saved", "error"),
    }


def _cells(section: Section, row: Row, *names: str) -> dict[str, str]:
    return {QUANTITIES[name].label: QUANTITIES[name].cell(section, row) for name in names}
