"""The built-in suites. Each file here declares one, and is named after it: `linear-fp32` is linear_fp32.py.

A suite's file imports optional and slow libraries only inside its functions.
"""

import importlib
import pkgutil
import runpy
from collections.abc import Sequence
from pathlib import Path

from tilewise.benchmarks.declare import Suite


def names() -> list[str]:
    return sorted(module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__) if module.name[0] != "_")


def load(wanted: Sequence[str] = ()) -> list[Suite]:
    """The suites with these names, or that these Python files declare. By default, all the built-in ones."""
    suites = [suite for name in dict.fromkeys(wanted or names()) for suite in _load_one(name)]
    found = [suite.name for suite in suites]
    if repeated := {name for name in found if found.count(name) > 1}:
        raise ValueError(f"two suites are named {min(repeated)!r}")
    return suites


def _load_one(name: str) -> list[Suite]:
    if name in names():
        return [importlib.import_module(f"{__name__}.{name.replace('-', '_')}").suite]
    if not name.endswith(".py"):
        raise ValueError(f"there is no suite {name!r}: give a Python file, or one of {', '.join(names())}")
    if not Path(name).is_file():
        raise ValueError(f"there is no file {name}")
    suites = [value for value in runpy.run_path(name).values() if isinstance(value, Suite)]
    if not suites:
        raise ValueError(f"{name} declares no Suite at its top level")
    return suites
