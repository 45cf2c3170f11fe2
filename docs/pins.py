"""Rewrite the table of the given page from the code. The meanings are the page's own, and a new field gets "?".

A family's `algorithm` comes first, wherever it is declared, and its other fields in their declared order.
"""

import re
import sys
from collections.abc import Collection
from pathlib import Path

from tilewise.kernels.runtime.settings import PINNABLE

HEAD = "| Family | Field | Values | Meaning |\n|---|---|---|---|\n"


def values_of(allowed: type | Collection[object]) -> str:
    return allowed.__name__ if isinstance(allowed, type) else ", ".join(f"`{value}`" for value in allowed)


def rewritten(page: str) -> str:
    before, _, rest = page.partition(HEAD)
    table, gap, after = rest.partition("\n\n")
    meanings = {
        (family, field): text for family, field, text in re.findall(r"`(\w+)` \| `(\w+)` \| .*? \| (.*) \|", table)
    }
    rows = [
        f"| `{family}` | `{field}` | {values_of(allowed)} | {meanings.get((family, field), '?')} |"
        for family, fields in sorted(PINNABLE.items())
        for field, allowed in sorted(fields.items(), key=lambda item: item[0] != "algorithm")
    ]
    return before + HEAD + "\n".join(rows) + gap + after


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(rewritten(path.read_text()))
