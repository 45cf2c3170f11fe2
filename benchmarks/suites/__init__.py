"""The built-in suites. Each file here declares one, and is named after it: `linear-fp32` is linear_fp32.py.

A suite's file imports optional and slow libraries only inside its functions.
"""

import importlib.util
import pkgutil
import sys
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType

from tilewise.benchmarks.declare import Suite
from tilewise.benchmarks.op_suite import ops_in, suite_of
from tilewise.benchmarks.report.results import BenchmarkError

HEADLINES = ("linear-fp32", "zero-rows", "depthwise", "lazy")  # with the largest goals


def names() -> list[str]:
    """The headline suites first, and whole models, which take longest, last."""
    found = {module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"}
    return [*HEADLINES, *sorted(found - set(HEADLINES), key=lambda name: (name == "models", name))]


def load(wanted: Sequence[str] = ()) -> list[Suite]:
    """The suites with these names, or that these Python files declare. By default, all the built-in ones."""
    suites = [suite for name in dict.fromkeys(wanted or names()) for suite in _load_one(name)]
    found = [suite.name for suite in suites]
    if repeated := {name for name in found if found.count(name) > 1}:
        raise BenchmarkError(f"two suites are named {min(repeated)!r}")
    return suites


def load_usable(wanted: Sequence[str]) -> list[Suite]:
    """A suite that lacks a package is an error if it was named, and is otherwise left out."""
    usable = []
    for suite in load(wanted):
        missing = ", ".join(name for name in suite.needs if importlib.util.find_spec(name) is None)
        problem = f"suite {suite.name!r} needs packages that are not installed: {missing}"
        if not missing:
            usable.append(suite)
        elif wanted:
            raise BenchmarkError(problem)
        else:
            print(f"tilewise: {problem}. It is left out.", file=sys.stderr)
    return usable


def load_step(name: str) -> Callable[[], object]:
    """The function that FILE.py:FUNCTION names."""
    file, _, function = name.rpartition(":")
    step = getattr(import_file(file), function, None)
    if not callable(step):
        raise BenchmarkError(f"{file} has no function {function!r} at its top level")
    return step


def _load_one(name: str) -> list[Suite]:
    if name in names():
        return [importlib.import_module(f"{__name__}.{name.replace('-', '_')}").suite]
    if not name.endswith(".py"):
        raise BenchmarkError(f"there is no suite {name!r}: give a Python file, or one of {', '.join(names())}")
    module = import_file(name)
    suites = [value for value in vars(module).values() if isinstance(value, Suite)]
    taken = {suite.name for suite in suites}
    suites += [suite_of(op) for op in ops_in(module) if op.name not in taken and (op.cases or not taken)]
    if not suites:
        raise BenchmarkError(f"{name} declares no Suite and no Op at its top level")
    return suites


def import_file(file: str) -> ModuleType:
    """Import a file as a real module, which torch.compile needs. It may import the files beside it."""
    if not (path := Path(file).resolve()).is_file():
        raise BenchmarkError(f"there is no file {file}")
    name = f"tilewise_benchmark_{zlib.crc32(bytes(path)):x}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None  # of any file whose name ends in .py
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    # Cached bytecode would hide an edit that kept the file's size, within the second of the one before.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
