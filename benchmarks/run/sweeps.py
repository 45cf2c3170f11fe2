"""Cases that the user derives from a suite's own: one `--shape`, or the points of a `--sweep`."""

import ast
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple, cast

import numpy as np

from tilewise.benchmarks.declare import Case, Suite, is_pin
from tilewise.benchmarks.report.results import BenchmarkError
from tilewise.kernels.runtime import pinned

MOST_POINTS = 1000
_LARGEST = 2**40  # no size on any card comes near
_FORMS = "NAME=128:4096:x2, NAME=0:100:+25 or NAME=3,5,7"
_NUMBER = r"(-?\d{0,15}\.?\d{1,15}(?:e[-+]?\d{1,2})?)"

# Texts as on the command line, or each name's values, which may be such a text too.
Sweeps = Sequence[str] | Mapping[str, str | Iterable[object]]


class Sweep(NamedTuple):
    names: list[str]  # all take the same value. Each is a parameter, an element of one (shape[0]), or family.field
    values: list[object]


class Point(NamedTuple):
    suite: Suite  # with the pins in its context
    case: Case
    pins: dict[str, object]


def parse(given: Sweeps) -> list[Sweep]:
    """The sweep that best serves as the horizontal axis comes first: numbers before words, and sizes before pins."""
    if isinstance(given, Mapping):
        sweeps = [_sweep(str(names), values) for names, values in given.items()]
    elif isinstance(given, list | tuple) and all(isinstance(text, str) for text in given):
        sweeps = [_sweep(names, values) for names, _, values in (text.partition("=") for text in given)]
    else:
        raise BenchmarkError(f"sweeps must be a list of strings, or a dict of each name's values, but got {given!r}")
    names = [name for sweep in sweeps for name in sweep.names]
    if len(sweeps) > 2 or len(set(names)) < len(names):
        raise BenchmarkError(f"give one or two sweeps, and no name twice, but got {', '.join(names)}")
    return sorted(sweeps, key=lambda sweep: (type(sweep.values[0]) not in (int, float), is_pin(sweep.names[0])))


def points(suite: Suite, bases: Sequence[Case], sweeps: Sequence[Sweep]) -> list[Point]:
    """Each base at every combination of the sweeps' values."""
    if not sweeps:
        return [Point(suite, case, {}) for case in bases]
    if len(bases) * math.prod(len(sweep.values) for sweep in sweeps) > MOST_POINTS:
        raise BenchmarkError(f"a sweep may have {MOST_POINTS:,} points in all, and this has more: take larger steps")
    found = {}
    for base, values in itertools.product(bases, itertools.product(*(sweep.values for sweep in sweeps))):
        changes = {name: value for sweep, value in zip(sweeps, values, strict=True) for name in sweep.names}
        pins = {name: changes.pop(name) for name in list(changes) if is_pin(name)}
        try:
            case = _with_changes(base, changes)
        except ValueError as error:
            raise BenchmarkError(f"cannot sweep suite {suite.name!r}: {error}") from None
        case = case.with_(" ".join([case.name, *(f"{name}={value}" for name, value in pins.items())]))
        found[case.name, case.dtype] = Point(_with_pins(suite, pins) if pins else suite, case, pins)
    return list(found.values())


def base_of(cases: Sequence[Case], sweeps: Sequence[Sweep]) -> Case:
    """The case to vary: the first that has the swept parameters."""
    wanted = {name.partition("[")[0] for sweep in sweeps for name in sweep.names if not is_pin(name)}
    return next((case for case in cases if wanted <= case.parameters.keys()), cases[0])


def reshaped(suite: Suite, base: Case, shape: str) -> Case:
    """`base` with the parameters of `shape`, such as "rows=64,out=10", changed."""
    try:
        call = cast(ast.Call, ast.parse(f"case({shape})", mode="eval").body)
        if call.args or not call.keywords:
            raise ValueError(shape)
        return _with_changes(base, {str(word.arg): _literal(ast.unparse(word.value)) for word in call.keywords})
    except (SyntaxError, ValueError, AttributeError):
        problem = f"cannot use the shape {shape!r} for suite {suite.name!r}, whose shapes read {_shape_of(base)}"
        raise BenchmarkError(problem) from None


def _sweep(joined: str, given: str | Iterable[object]) -> Sweep:
    names = [name.strip() for name in joined.split(",")]
    try:
        if not all(names) or not isinstance(given, Iterable):
            raise ValueError(f"write {_FORMS}")
        values = list(itertools.islice(_values(given) if isinstance(given, str) else given, MOST_POINTS + 1))
        if not values:
            raise ValueError("it has no values")
        values = [value.item() if isinstance(value, np.generic) else value for value in values]
        for name, value in itertools.product(filter(is_pin, names), values):
            _pinned(name, value)  # only to check it
    except (ValueError, TypeError) as error:
        raise BenchmarkError(f"cannot sweep {joined!r}: {error}") from None
    return Sweep(names, values)


def _values(text: str) -> Iterable[object]:
    if ":" not in text:
        words = [word.strip() for word in re.split(r",(?![^(]*\))", text)]  # at the commas outside tuples
        if not all(words):
            raise ValueError(f"write {_FORMS}")
        return map(_literal, words)
    if not (match := re.fullmatch(f"{_NUMBER}:{_NUMBER}:([x+]){_NUMBER}", text.replace(" ", ""))):
        raise ValueError(f"write {_FORMS}")
    first, last, step = (Fraction(match[i]) for i in (1, 2, 4))  # exact, so that 0.1:0.3:+0.1 reaches its end
    if first > last:
        raise ValueError("it must start at its smaller end")
    if match[3] == "+":
        if step <= 0:
            raise ValueError("its step must be above 0")
        steps = (first + i * step for i in itertools.count())
    else:
        if step <= 1 or first <= 0:
            raise ValueError("it must start above 0, and its factor must be above 1")
        steps = (first * step**i for i in itertools.count())
    is_whole = "." not in match[1] and first.denominator == 1 and (match[3] == "x" or step.denominator == 1)
    return map(round if is_whole else float, itertools.takewhile(lambda value: value <= last, steps))


def _literal(word: str) -> object:
    """A word that is no Python literal is a string, and needs no quotes."""
    try:
        return ast.literal_eval(word)
    except (SyntaxError, ValueError, TypeError):
        return word


def _with_changes(base: Case, changes: Mapping[str, object]) -> Case:
    """A copy of `base`, named after its new parameters. Raises a ValueError if a change does not fit."""
    parameters = dict(base.parameters)
    for name, value in changes.items():
        whole, _, index = name.removesuffix("]").partition("[")
        old = parameters.get(whole)
        if name in parameters:
            parameters[name] = _replacement(old, value, name)
        elif isinstance(old, tuple) and index in map(str, range(len(old))):
            parameters[whole] = tuple(_replacement(x, value, name) if str(i) == index else x for i, x in enumerate(old))
        else:
            raise ValueError(f"it has no parameter {name!r}. Its cases read {_shape_of(base)}, and a pin FAMILY.FIELD")
    return base.with_("", role="report", large=True, autotune=False, **parameters)


def _replacement(old: object, value: object, name: str) -> object:
    """`value`, if it can take the place of `old`."""
    if isinstance(old, str) and value is not None:
        return str(value)
    if type(old) is int and type(value) is float and value.is_integer():  # as 1e4 is
        value = int(value)
    kinds = type(old), type(value)
    if kinds[0] is not kinds[1] and kinds != (float, int) and type(None) not in kinds:
        raise ValueError(f"{name} takes values like {old!r}, but got {value!r}")
    if isinstance(old, tuple) and isinstance(value, tuple) and {type(x) for x in old} == {int}:
        return tuple(_replacement(min(old), x, name) for x in value)
    if isinstance(value, int | float):
        least = -_LARGEST if isinstance(old, int | float) and old < 0 else 0
        if not least <= value <= _LARGEST:
            raise ValueError(f"{name} must be from {least:,} to {_LARGEST:,}, but got {value!r}")
    return value


def _shape_of(case: Case) -> str:
    return ",".join(f"{name}={value!r}" for name, value in case.parameters.items())


def _pinned(name: str, value: object) -> AbstractContextManager[None]:
    family, _, field = name.partition(".")
    return pinned(family, **{field: value})


def _with_pins(suite: Suite, pins: Mapping[str, object]) -> Suite:
    @contextmanager
    def context(case: Case) -> Iterator[None]:
        with suite.context(case), ExitStack() as stack:
            for name, value in pins.items():
                stack.enter_context(_pinned(name, value))
            yield

    return replace(suite, context=context)
