"""What a function's bytecode shows without running it."""

import dis
import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType, FrameType, FunctionType
from typing import NamedTuple

from tilewise.nn.module import home_of

_PUSHES = ("LOAD_FAST", "LOAD_CONST")
_IDLE = ("EXTENDED_ARG", "NOP", "PRECALL")

# Decorators' wrappers that hand on a call and its result as they are. Checkpointing acts only in the outermost class.
_TRANSPARENT = {("transformers", "wrapped_func"), ("transformers", "forward_with_checkpointing")}
_KEEP_THE_RESULT = {*_TRANSPARENT, ("kernels", "new_forward")}


class UntraceableError(Exception):
    """The `forward` does something that a trace would miss."""


@cache
def checked_globals(code: CodeType) -> tuple[str, ...]:
    """The globals that the code reads. Raises for what it could do without any stand-in noticing."""
    if code.co_exceptiontable:
        raise UntraceableError("has a try, a with or a yield")
    steps = _steps(code)
    for step in steps:
        action, _, place = step.opname.partition("_")
        is_outer = place == "GLOBAL" or (place == "DEREF" and step.argval in code.co_freevars)
        if action == "IMPORT" or (action in ("STORE", "DELETE") and is_outer):
            raise UntraceableError("has a side effect")
        if action == "MATCH" or (place in ("ATTR", "METHOD") and step.argval.startswith("__")):
            raise UntraceableError("inspects an object")
    inner = [name for const in _inner(code) for name in checked_globals(const)]
    return (*[step.argval for step in steps if step.opname == "LOAD_GLOBAL"], *inner)


@cache
def tested_variables(code: CodeType) -> frozenset[str]:
    """Those of which the code asks `is None`, or the like.

    A stand-in is never None. That is known to be right only for what was read or given, so any other test raises.
    """
    steps, names = _steps(code), set()
    stores = [step for i, step in enumerate(steps) if "STORE_FAST" in step.opname and not _stores_getattr(steps, i)]
    assigned = " ".join(step.argrepr for step in stores).replace(",", " ").split()
    for i, step in enumerate(steps):
        if step.opname == "IS_OP" or step.opname.endswith("_NONE"):
            has_constant = step.opname == "IS_OP" and steps[i - 1].opname == "LOAD_CONST"
            tested = steps[i - 1 - has_constant]
            name = tested.argrepr.rpartition(", ")[2]  # since Python 3.13, one instruction may load two
            is_given = "LOAD_FAST" in tested.opname and name not in assigned
            is_read = tested.opname in ("LOAD_ATTR", "LOAD_GLOBAL")
            if not (is_given or is_read) or (step.opname == "IS_OP" and not has_constant):
                raise UntraceableError("branches on the identity of a result")
            if is_given:
                names.add(name)
    if any(map(tested_variables, _inner(code))):
        raise UntraceableError("branches on the identity of a result")
    return frozenset(names)


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _inner(code: CodeType) -> list[CodeType]:
    return [const for const in code.co_consts if isinstance(const, CodeType)]


def _stores_getattr(steps: list[dis.Instruction], end: int) -> bool:
    """Whether the statement that ends there is as simple as `name = getattr(self, "name", None)`."""
    start = next((i for i in reversed(range(end)) if steps[i].opname == "LOAD_GLOBAL"), end)
    rest = [step for step in steps[start + 1 : end + 1] if step.opname != "PRECALL"]
    if steps[start].argval != "getattr" or any(step.is_jump_target for step in rest):
        return False
    return [step.opname for step in rest if not step.opname.startswith(_PUSHES)] == ["CALL", "STORE_FAST"]


def unpacked_count(frame: FrameType) -> int | None:
    """If the frame is at a statement such as `a, b = ...`: how many items that takes."""
    step = next(step for step in dis.get_instructions(frame.f_code) if step.offset == frame.f_lasti)
    return step.argval if step.opname == "UNPACK_SEQUENCE" else None


def is_transparent(function: object) -> bool:
    return _origin(function) in _TRANSPARENT


def _origin(function: object) -> tuple[str, str] | None:
    """Its package, and its own name, which `functools.wraps` does not change."""
    if not isinstance(function, FunctionType):
        return None
    return home_of(function).partition(".")[0], function.__code__.co_name


def shared_calls(forward: Callable[..., object]) -> list[tuple[str, ...]]:
    """Groups of children that a straight run of the code calls on one variable, and that it names nowhere else."""
    listing, groups = _listing(forward), []
    for run in re.split(r"label;|\w*JUMP\w* \S*;", listing.text):
        calls: dict[str, list[str]] = {}
        for found in re.finditer(r"load self;attr (\w+);load (\w+);CALL 1;|store (\w+);", run):
            name, variable, stored = found.groups()
            if stored:
                groups.append(calls.pop(stored, []))
            elif listing.uses[name] == 1:
                calls.setdefault(variable, []).append(name)
        groups += calls.values()
    return [tuple(names) for names in groups if len(names) > 1]


class Ending(NamedTuple):
    """A forward that ends as `x = self.a(x); x = self.b(x); return x, other`."""

    names: tuple[str, ...]  # of those children, which the code names nowhere else
    items: int  # that it returns, or 0 if it returns x alone


def ending(forward: Callable[..., object]) -> Ending | None:
    listing = _listing(forward)
    calls = r"(?P<calls>(?:load self;attr \w+;load (?P<x>\w+);CALL 1;store (?P=x);)"
    calls += r"(?:load self;attr \w+;load (?P=x);CALL 1;store (?P=x);)*)"
    result = r"load (?P=x);(?:(?P<others>(?:load (?!(?P=x);)\w+;)+)BUILD_TUPLE (?P<count>\d+);)?RETURN_VALUE \S*;$"
    found = re.search(calls + result, listing.text)
    inner = inspect.unwrap(forward, stop=lambda function: _origin(function) not in _KEEP_THE_RESULT)
    if found is None or listing.text.count("RETURN_") > 1 or hasattr(inner, "__wrapped__"):
        return None
    names = tuple(re.findall(r"attr (\w+);", found["calls"]))
    return Ending(names, int(found["count"] or 0)) if all(listing.uses[name] == 1 for name in names) else None


class _Listing(NamedTuple):
    text: str  # the instructions, in words that all versions of Python share
    uses: Counter[object]  # of each name of an attribute or a global


def _listing(forward: Callable[..., object]) -> _Listing:
    """Empty unless the method leaves `self` as it is, and has no `try` or `with`."""
    code = getattr(inspect.unwrap(forward), "__code__", None)
    if code is None or code.co_exceptiontable or code.co_varnames[:1] != ("self",):
        return _Listing("", Counter())
    steps = list(dis.get_instructions(code))
    text = "".join(f"{word};" for step in steps for word in _words(step))
    uses = Counter(step.argval for step in steps if step.opcode in dis.hasname)
    return _Listing("" if "store self;" in text else text, uses)


def _words(step: dis.Instruction) -> Iterator[str]:
    if step.is_jump_target:
        yield "label"
    if actions := re.findall(r"(LOAD|STORE)_FAST", step.opname):  # since Python 3.13, one instruction may do two
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        yield from (f"{action.lower()} {name}" for action, name in zip(actions, names, strict=True))
    elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        yield f"attr {step.argval}"
    elif step.opname not in _IDLE:
        yield f"{step.opname} {step.arg}"
