"""What a run's figures depend on: the card, the versions, the flags and the code. Resuming compares them."""

import ast
import dataclasses
import glob
import hashlib
import importlib.util
import linecache
import platform
import shutil
import site
import subprocess
import sys
import sysconfig
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache, partial
from pathlib import Path
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType

import torch
import triton

import tilewise
from tilewise.benchmarks.declare import Suite
from tilewise.benchmarks.report.results import Environment
from tilewise.benchmarks.run.timing import Timer
from tilewise.kernels.runtime import table
from tilewise.kernels.runtime.guard import is_builtin

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_PROCESS = uuid.uuid4().hex


def environment(timer: Timer | None, quick: bool, tuning: bool) -> Environment:
    versions = {
        "tilewise": tilewise.__version__,
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "python": platform.python_version(),
    }
    flags = {
        "cases": "tuning" if tuning else "reporting" if timer else "reporting and small",
        "quick": quick,
        "matmul_tf32": torch.backends.cuda.matmul.fp32_precision == "tf32",
        "conv_tf32": torch.backends.cudnn.conv.fp32_precision == "tf32",  # type: ignore[attr-defined]
    }
    if timer is not None:
        versions |= {"cuda": str(torch.version.cuda or torch.version.hip), "cudnn": str(torch.backends.cudnn.version())}
        flags |= {"cudnn_benchmark": True, "inductor_persistent_tma_matmul": True}
        flags |= {"tuned_winners": table.fingerprint(timer.name)}
    date = datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")
    return Environment(timer.name if timer else None, versions, _commit(), flags, date=date)


def _commit() -> str | None:
    """The commit of Tilewise's checkout. An installed copy has none, even inside another project's repository."""
    root = Path(__file__).resolve().parents[2]
    command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    if not (root / ".git").exists() or shutil.which("git") is None:
        return None
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None


def note_modules(digests: dict[str, str]) -> None:
    """Add the user's imported modules and packages: all but installed ones and the main script."""
    for name, module in list(sys.modules.items()):
        if name not in digests and "." not in name and not name.startswith("__") and _is_users(module):
            digests[name] = _digest_of_files(name)


def changed_module(digests: dict[str, str]) -> str | None:
    """The path of a module whose files differ from `digests`, if any. One that is gone cannot be in use."""
    for name, digest in digests.items():
        if _digest_of_files(name) not in (digest, ""):
            return _places(name)[0]
    return None


def digest_of(suite: Suite) -> str:
    """A hash of the suite's functions and of the user's code that they name, even in a script or a notebook."""
    parts = suite.inputs, dict(suite.providers), suite.grad_output, suite.context, suite.reference, suite.checked
    return _digest(text.encode(errors="replace") for text in _describe(parts, {}))


def _is_users(module: object) -> bool:
    """Whether it is not an installed module. The main script and a notebook count, though they may have no file."""
    attributes = vars(module) if isinstance(module, ModuleType) else {}
    places = [attributes["__file__"]] if attributes.get("__file__") else list(attributes.get("__path__", ()))
    return attributes.get("__name__") == "__main__" or any(not str(place).startswith(_INSTALLED) for place in places)


def _places(name: str) -> list[str]:
    """A package's folders or a module's file, whether or not it has been imported."""
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # imported, but not from anywhere
        return []
    return [] if spec is None else list(spec.submodule_search_locations or filter(None, [spec.origin]))


def _digest_of_files(name: str) -> str:
    files = []
    for place in _places(name):
        files += [Path(place), *(Path(place, file) for file in glob.glob("**/*.py", root_dir=place, recursive=True))]
    contents = [file.read_bytes() for file in sorted(files) if file.is_file()]
    return _digest(contents) if contents else ""


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def _describe(value: object, seen: dict[int, object]) -> Iterator[str]:
    """Text that is the same in every process, and leaves out what running changes, such as caches and tensors."""
    if isinstance(value, str | bytes | int | float | torch.dtype):
        yield repr(value)
    elif isinstance(value, frozenset):
        yield repr(sorted(map(repr, value)))
    elif isinstance(value, tuple):
        for part in value:
            yield from _describe(part, seen)
    elif id(value) not in seen:
        seen[id(value)] = value
        yield from _describe(_parts(value), seen)


def _parts(value: object) -> tuple[object, ...]:
    """The values that decide what `value` does."""
    if isinstance(value, FunctionType):
        return _parts_of_function(value)
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, BuiltinMethodType):  # such as an autograd Function's `apply`
        return value.__name__, value.__self__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, dict):
        return tuple(item for item in value.items() if isinstance(item[0], str))
    if isinstance(value, list):
        return tuple(filter(callable, value))
    if isinstance(value, type):
        members = [getattr(member, "__func__", member) for member in vars(value).values()]
        is_users = value.__module__ not in sys.modules or _is_users(sys.modules[value.__module__])
        return (value.__name__, members, value.__bases__) if is_users else (value.__qualname__,)
    if isinstance(value, ModuleType):
        return value.__name__, _digest_of_files(value.__name__) if _is_users(value) else ""
    if dataclasses.is_dataclass(value):
        return type(value), *(getattr(value, item.name) for item in dataclasses.fields(value))
    # Triton's kernels, autotuners and constants hold what they wrap in these attributes.
    wrapped = (getattr(value, "__dict__", {}).get(name) for name in ("fn", "value", "__wrapped__"))
    return type(value), getattr(value, "__name__", None) if callable(value) else None, *wrapped


def _parts_of_function(function: FunctionType) -> tuple[object, ...]:
    """Its source, and for a user's function the values of the names in that."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    trees = _definitions("".join(linecache.getlines(code.co_filename))).get(code.co_firstlineno, [])
    source = function.__qualname__, *map(ast.dump, trees)
    is_generated = not trees and function.__name__.startswith("_")  # as the methods of a dataclass or a named tuple are
    if is_builtin(function) or is_generated or code.co_filename.startswith((*_INSTALLED, "<frozen")):
        return *source, getattr(function, "__wrapped__", None)
    if not trees:  # it came from `exec` or a prompt, so only this process can tell that it is the same
        return _PROCESS, hash(code), *_captured(function)
    names = [node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)]
    named = [function.__globals__.get(name) for name in names if name not in code.co_varnames + code.co_freevars]
    return *source, function.__defaults__, function.__kwdefaults__, *named, *_captured(function)


@lru_cache(64)
def _definitions(source: str) -> dict[int, list[ast.AST]]:
    """The functions of a file or a notebook's cell, by their first lines."""
    found: dict[int, list[ast.AST]] = {}
    with suppress(SyntaxError):  # the file is being edited
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef | ast.Lambda):
                first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
                found.setdefault(first, []).append(node)
    return found


def _captured(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            yield cell.cell_contents
