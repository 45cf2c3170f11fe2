import runpy
from pathlib import Path

from tilewise.benchmarks.report.plots import pictures

EXAMPLE = Path(__file__).parents[2] / "examples" / "paper_figure.py"


def test_it_makes_a_figure_of_two_panels_in_under_twenty_lines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("suite", "sweep"):  # the report's own pictures take most of the time
        monkeypatch.setattr(pictures, name, lambda *_: None)
    runpy.run_path(str(EXAMPLE))
    assert len(list(filter(None, EXAMPLE.read_text().splitlines()))) < 20
    assert {path.suffix for path in tmp_path.glob("figure.*")} == {".pdf", ".svg", ".png", ".csv", ".tex"}
    assert "n & mine (MB) & eager (MB) & mine (MB) & eager (MB)" in (tmp_path / "figure.tex").read_text()
    assert r"& 134 & 268 \\" in (tmp_path / "figure.tex").read_text()
