"""The code in the pages on modules, levels and converting runs as printed."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["modules", "levels", "convert"])
def test_the_page_runs(page):
    text = (Path(__file__).parents[1] / "docs" / f"{page}.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"__name__": page})
