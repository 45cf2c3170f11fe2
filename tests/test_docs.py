"""The Python in the README and the docs runs. A page's blocks form one program."""

import os
import re
import runpy
import shutil
from pathlib import Path

import pytest

from helpers import run_python
from tilewise.kernels.activation import definition

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: page.read_text()
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
}
PROGRAMS = {name: "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)) for name, text in PAGES.items()}


@pytest.mark.parametrize("page", [name for name, program in PROGRAMS.items() if program])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for registry in ("_definitions", "_defaults"):  # so that a page's own activations do not outlive it
        monkeypatch.setattr(definition, registry, dict(getattr(definition, registry)))
    Path("page.py").write_text(PROGRAMS[page])
    runpy.run_path(os.path.abspath("page.py"))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    folder = ROOT if (ROOT / page).exists() else ROOT / "docs"
    prose = re.sub(r"```.*?```|`.*?`", "", PAGES[page], flags=re.S)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (folder / target).exists()] == []


def test_the_page_of_pins_is_current(tmp_path):
    """In a process of its own, since other tests add families and algorithms."""
    page = Path(shutil.copy(ROOT / "docs" / "pins.md", tmp_path))
    run_python(ROOT / "docs" / "pins.py", page)
    assert page.read_text() == PAGES["pins.md"], "run `make docs`"
    assert "| ? |" not in PAGES["pins.md"], "say in docs/pins.md what the new field means"


def test_the_page_of_rules_quotes_a_real_one():
    (quoted,) = re.findall(r"^```py\n(.*?)^```", PAGES["rules.md"], re.M | re.S)
    assert quoted in (ROOT / "nn/graph/rules/epilogues.py").read_text()
