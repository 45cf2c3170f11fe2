"""`results.plot`, `results.table`, and the files for a paper."""

import csv
import io
import itertools
import re
from html.parser import HTMLParser

import pytest
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.text import Text
from typer.testing import CliRunner

from tilewise.benchmarks import BenchmarkError, Report
from tilewise.benchmarks.cli import app
from tilewise.benchmarks.report.analysis import sections
from tilewise.benchmarks.report.plots import pictures
from tilewise.benchmarks.report.plots.looks import looks_of
from tilewise.benchmarks.report.results import Ceilings, Environment, Row, SuiteRecord

AWKWARD = r"=1+1 $\nope$ <b>&_%#{~^--"
DOUBLING = [128 * 2**i for i in range(8)]


def swept(providers=("mine", "eager"), suite="s", **axes):
    """The first provider takes a millisecond for each unit of the first axis, the second two, and so on."""
    rows = []
    for values in itertools.product(*axes.values()):
        n, parameters = values[0] if isinstance(values[0], int) else 1, dict(zip(axes, values, strict=True))
        for i, provider in enumerate(providers, 1):
            figures = {"median_ms": i * n, "peak_bytes": 10 * i * n, "flops": 4e9 * n, "parameters": parameters}
            rows.append(Row(suite, str(values), "float32", "forward", provider, "ok", **figures))
    first, second, *_ = *axes, ""
    record = SuiteRecord(suite, providers[0], metric="flops", sweep=first, second_sweep=second)
    return Report(Environment("Pretend GPU", ceilings=Ceilings(1000.0, 5.0)), rows, [record])


def heights(axes):
    return [list(line.get_ydata()) for line in axes.lines if line.get_marker() != "None"]


def legend_of(figure):
    return [text.get_text().strip() for text in figure.legends[0].texts]


def test_a_sweep_shows_throughput_speed_up_and_memory():
    figure = swept(n=DOUBLING).plot()
    assert isinstance(figure, Figure) and figure.get_figwidth() == 6.9
    assert {axes.get_ylabel(): heights(axes) for axes in figure.axes} == {
        "TFLOP/s": [[4] * 8, [2] * 8],
        "speed-up over eager": [[2] * 8],
        "peak memory": [[10 * n for n in DOUBLING], [20 * n for n in DOUBLING]],
    }
    assert [axes.get_yscale() for axes in figure.axes] == ["linear", "linear", "log"]


@pytest.mark.parametrize(
    ("values", "scale"),
    [(DOUBLING, "log"), ([1, 3, 10, 30], "log"), ([10, 20, 30, 40], "linear"), ([0, 1, 8], "linear")],
)
def test_geometric_steps_get_a_log_axis(values, scale):
    figure = swept(n=values).plot(y="peak")
    assert (figure.axes[0].get_xscale(), figure.get_figwidth()) == (scale, 3.3)


def test_two_sweeps_give_a_grid_or_a_heat_map():
    assert [axes.get_title() for axes in swept(n=[1, 2], m=[5, 6]).plot(y="time").axes] == ["m=5", "m=6"]
    results = swept(n=[4, 1, 2], m=range(5))
    results.rows[0].status = "failed"
    mine, eager = results.plot(y="time").axes[:2]
    assert mine.collections[0].get_array().tolist() == [[1, 2, None]] + [[1, 2, 4]] * 4
    assert eager.collections[0].get_array().tolist() == [[2, 4, 8]] * 5
    assert mine.collections[0].get_clim() == eager.collections[0].get_clim() == (1, 8)
    assert len(results.plot(y="time", heat_map=False).axes) == 5


def test_pins_compare_in_one_plot():
    figure = swept(n=[1, 2], **{"matmul.algorithm": ["a", "b"]}).plot(y="time")
    assert len(figure.axes) == 1 and legend_of(figure) == ["algorithm=a", "algorithm=b", "eager"]
    (axes,) = swept(**{"matmul.algorithm": ["a", "b"]}).plot(y="time").axes
    assert [bar.get_width() for bar in axes.patches] == [1, 2, 1, 2]


def test_parameters_that_move_together_share_a_line_and_unrelated_cases_have_none():
    results = swept(n=[1, 2, 3])
    for row in results.rows:
        row.parameters = {**row.parameters, "shape": [row.parameters["n"], 7]}
    assert heights(results.plot("shape[0]", "time").axes[0]) == [[1, 2, 3], [2, 4, 6]]
    for row in results.rows:
        row.parameters["m"] = 2 * row.parameters["n"]
    assert {line.get_linestyle() for line in results.plot("m", "time").axes[0].lines} == {"None"}


def test_where_picks_rows_and_a_wrong_one_is_a_named_gap():
    results = swept(n=[1, 2, 3], m=[5, 6])
    results.rows[4].status = "wrong"
    figure = results.plot(y="time", where={"m": 5, "provider": ["mine"]})
    assert heights(figure.axes[0]) == [pytest.approx([1, float("nan"), 3], nan_ok=True)]
    assert "m=5. Missing: 1 row wrong" in " ".join(figure.get_suptitle().split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": "rows"}, "has no 'rows': choose among case, dtype, pass, provider, n"),
        ({"y": "speed"}, "cannot plot 'speed': choose among time"),
        ({"y": "bandwidth"}, "has 'bandwidth'. The suite has: time, tflops, speedup, peak"),
        ({"y": []}, "nothing to plot"),
        ({"where": {"n": 3}}, "no row has n=3: choose among 1, 2"),
        ({"where": {"provider": "eager"}, "y": "speedup"}, "no row to plot"),
        ({"where": "n"}, "where must be a dict"),
        ({"y": 3}, "cannot plot '3'"),
        ({"heat_map": True}, "needs two parameters"),
        ({"suite": "t"}, "suite= takes one of 's'"),
        ({"width": "column"}, "width must be from 2"),
    ],
)
def test_a_bad_plot_is_named(arguments, message):
    with pytest.raises(BenchmarkError, match=message):
        swept(n=[1, 2]).plot(**arguments)


def test_the_command_s_spellings_work_in_python_and_a_suffix_is_never_a_stem(tmp_path):
    figure = swept(n=[1, 2, 4]).plot(y="time,peak", where={"n": (1, 2)})
    assert [list(axes.lines[0].get_xdata()) for axes in figure.axes] == [[1, 2], [1, 2]]
    with pytest.raises(BenchmarkError, match=r"for a\.eps, call savefig"):
        figure.save(tmp_path / "a.eps")


def test_no_two_providers_look_alike_and_each_keeps_its_look():
    names = ["mine", "eager", "compile", "mine-plain", *map(str, range(30))]
    results = swept(names, n=[1, 2])
    looks = looks_of(results)
    assert len({look.colour for look in looks.values()}) == len(names)
    assert len({(look.marker, look.dashes) for look in looks.values()}) == len(names)
    assert len({looks[name].hatch for name in names[2:11]}) == 9
    assert looks_of(swept(["mine", "mine-plain", "eager"], n=[1]))["mine-plain"] == looks["mine-plain"]
    (line,) = results.plot(y="time", where={"provider": "7"}).axes[0].lines
    assert (line.get_color(), line.get_marker()) == (looks["7"].colour, looks["7"].marker)


def test_the_table_is_flat_and_a_parameter_hides_no_figure():
    first, second = swept(bytes=[2], shape=[[3, 4]]).table()
    assert first.keys() == second.keys() and not any(isinstance(value, list | dict | tuple) for value in first.values())
    wanted = {"provider": "mine", "parameter bytes": 2, "shape[1]": 4, "median_ms": 2, "tflops": 4, "speedup": 2}
    assert wanted.items() <= first.items()


def test_names_stay_text_in_every_format(tmp_path):
    results = swept([AWKWARD, "eager"], AWKWARD, **{AWKWARD: [1, 2], "op": [AWKWARD, "@b"]})
    with rc_context({"text.usetex": True}):  # as a user's own settings may have it
        figure = results.plot(y="time")
        pdf, svg, png, table, tex = (path.read_bytes() for path in figure.save(tmp_path / "new" / "fig.1"))
    named = [text for text in figure.findobj(Text) if AWKWARD in text.get_text()]
    assert len(named) >= 4 and not any(text.get_parse_math() or text.get_usetex() for text in named)
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf and b"<svg" in svg and png.startswith(b"\x89PNG")

    cells = [cell for line in csv.reader(io.StringIO(table.decode())) for cell in line]
    assert f"'{AWKWARD}" in cells and not any(cell.startswith(("=", "@")) for cell in cells)
    escaped = (
        r"=1+1 \$\textbackslash{}nope\$ \textless{}b\textgreater{}\&\_\%\#\{\textasciitilde{}\textasciicircum{}-{}-"
    )
    assert rf"op={escaped} & 2 & 2 & 4 \\" in tex.decode().splitlines()

    parser, texts = HTMLParser(), []
    parser.handle_data = texts.append
    parser.feed(results.table()._repr_html_())
    assert texts.count(AWKWARD) == 1 + 8 + 4 + 4


def tex_lines(figure):
    return figure.content("tex").decode().splitlines()[4:-2]


def test_a_quantity_s_columns_keep_one_unit():
    assert tex_lines(swept(**{"q[2]": [512, 2**20, 2**30]}).plot(y=["peak", "time", "speedup"])) == [
        r" & \multicolumn{2}{c}{peak memory} & \multicolumn{2}{c}{device time}"
        r" & \multicolumn{1}{c}{speed-up over eager} \\",
        r"\cmidrule(lr){2-3} \cmidrule(lr){4-5} \cmidrule(lr){6-6}",
        r"q[2] & mine (MB) & eager (MB) & mine (ms) & eager (ms) & mine \\",
        r"\midrule",
        r"512 & 0.00512 & 0.0102 & 512 & 1,024 & 2x \\",
        r"1048576 & 10.5 & 21 & 1,048,576 & 2,097,152 & 2x \\",
        r"1073741824 & 10,737 & 21,475 & 1,073,741,824 & 2,147,483,648 & 2x \\",
    ]


def test_labels_set_on_a_figure_reach_its_table():
    figure = swept(n=[1, 2], causal=[False, True]).plot(y="peak")
    figure.axes[0].set(xlabel="", ylabel=r"memory, at \$5 & 10%", title="[full]")
    figure.axes[1].set(xlabel=r"my_tokens, $n_{\mathrm{kv}}$", ylabel="the second panel's")
    figure.legends[0].texts[0].set_text("$5 kernel")
    assert tex_lines(figure) == [
        r" &  & \multicolumn{2}{c}{memory, at \$5 \& 10\%} \\",
        r"\cmidrule(lr){3-4}",
        r" & my\_tokens, $n_{\mathrm{kv}}$ & \$5 kernel (B) & eager (B) \\",
        r"\midrule",
        r"{}[full] & 1 & 10 & 20 \\",
        r"{}[full] & 2 & 20 & 40 \\",
        r"causal=True & 1 & 10 & 20 \\",
        r"causal=True & 2 & 20 & 40 \\",
    ]


def test_so_do_those_of_bars_and_heat_maps():
    bars = swept(op=["a", "b"]).plot(y="tflops")
    bars.axes[0].set(xlabel="rate", ylabel="activation")
    assert tex_lines(bars)[:3:2] == [r" & \multicolumn{2}{c}{rate} \\", r"activation & mine & eager \\"]
    heat = swept(n=[1, 2], m=range(5)).plot(y="speedup")
    heat.axes[0].set(xlabel="$n$", ylabel="$m$")
    heat.axes[0].collections[0].colorbar.set_label("gain")
    assert tex_lines(heat)[:3:2] == [r" &  & \multicolumn{1}{c}{gain} \\", r"$m$ & $n$ & mine \\"]


def test_a_notebook_shows_the_figure_without_pyplot():
    assert swept(n=[1, 2]).plot(y="time")._repr_png_().startswith(b"\x89PNG")


def test_an_edited_file_is_never_replaced(tmp_path, no_plots):
    results, table = swept(n=[1, 2]), tmp_path / "figures" / "s.peak-over-eager.tex"
    command = ["report", str(tmp_path), "--format", "tex", "--plot", "peak/eager"]
    for peak in (10, 5):  # as when a run is resumed
        results.rows[0].peak_bytes = peak
        results.save(tmp_path / "results.json")
        assert CliRunner().invoke(app, command).exit_code == 0
    assert re.search(r"^1 & 0.25x ", table.read_text(), re.M)
    table.write_text("my own")
    assert "has been edited" in CliRunner().invoke(app, command).output and table.read_text() == "my own"


def test_without_a_gpu_a_suite_s_counts_are_drawn_over_eager_s():
    results = swept(n=[1, 1000])
    results.environment.gpu = None
    (axes,) = pictures.suite(results, sections(results)[0]).axes
    assert [(bar.get_x(), bar.get_width()) for bar in axes.patches] == [(1, -0.5)] * 2
    assert [text.get_text() for text in axes.texts] == ["0.5x"] * 2


def test_a_picture_stops_growing_with_the_rows():
    results = swept(n=range(1, 200))
    figure = pictures.suite(results, sections(results)[0])
    assert len(figure.axes[0].patches) == 160 and "The first 80 of 199 cases" in figure.get_suptitle()
