"""What a benchmark declares: inputs, cases, competitors, work and goals. It holds no measuring code."""

import importlib.util
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, get_args

import torch
from torch import Tensor

# "forward" runs without gradients. "backward" is timed alone, on a graph built beforehand.
Pass = Literal["forward", "backward", "forward+backward"]
# "report" and "tune" are full-size sets, kept apart so that tiles are not judged on the shapes that chose them.
# Where there is no GPU, "report" cases are counted on meta tensors, and "small" ones checked in the interpreter.
Role = Literal["report", "tune", "small"]
Metric = Literal["flops", "bytes", "time", "host"]
# "time" is the device's, by graph replay. "wall" is the clock's around ordinary calls, and "host" the host's share.
Measure = Literal["time", "wall", "host", "saved", "peak", "error"]
Amount = float | tuple[float, float]  # of the forward pass, or of (forward, backward)


class Case:
    """One problem. Any other keyword is a parameter: `Case(rows=64).rows` is 64.

    Parameters are numbers, strings, booleans, None or tuples of those. `large` cases count in geometric means,
    `autotune` ones also run `torch.compile(mode="max-autotune")`, and `passes` replaces the suite's. `tolerance`
    is a relative error to accept even where eager's is far smaller, as under TF32.
    """

    def __init__(
        self,
        name: str = "",
        /,
        *,
        dtype: torch.dtype = torch.bfloat16,
        role: Role = "report",
        large: bool = True,
        autotune: bool = False,
        passes: Sequence[Pass] = (),
        tolerance: float = 0.0,
        **parameters: Any,
    ) -> None:
        _check_choices("role", [role], Role)
        _check_choices("passes", passes, Pass)
        self.name = str(name) or " ".join(f"{key}={value}" for key, value in parameters.items())
        self.dtype, self.role, self.large, self.autotune = dtype, role, bool(large), autotune
        self.passes, self.tolerance, self.parameters = tuple(passes), tolerance, parameters

    def __getattr__(self, name: str) -> Any:
        parameters = vars(self).get("parameters", {})
        if name not in parameters:
            raise AttributeError(f"the case has no parameter {name!r}; it has: {', '.join(parameters)}")
        return parameters[name]

    def __repr__(self) -> str:
        return f"Case({self.name!r}, dtype={self.dtype}, role={self.role!r})"

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def with_(self, name: str | None = None, /, **changes: Any) -> "Case":
        """A copy with other settings or parameters."""
        settings = {key: value for key, value in vars(self).items() if key not in ("name", "parameters")}
        return Case(self.name if name is None else name, **{**settings, **self.parameters, **changes})

    def randn(self, *shape: int, scale: float = 1.0, grad: bool = True) -> Tensor:
        """Normal values of the case's dtype, on the default device, which the runner sets."""
        values = torch.empty(shape, dtype=self.dtype)
        # On the meta device, normal_ would import the compiler, which takes seconds.
        return (values if values.is_meta else values.normal_(std=scale)).requires_grad_(grad)


@dataclass(frozen=True)
class Provider:
    """A competitor that needs more than a plain function.

    Give `function`, or `build`, which makes it once for each case (a model, buffers, a late import).
    """

    function: Callable[..., object] | None = None
    _: KW_ONLY
    build: Callable[[Case], Callable[..., object]] | None = None
    context: Callable[[], AbstractContextManager[object]] = nullcontext  # around forward and backward
    when: Callable[[Case], bool] = lambda case: True
    needs: str = ""  # an optional package, without which the provider is left out
    gpu_only: bool = False
    tolerance: float = 0.0  # as for a case
    # Without autograd: given the keyword grad_output, the function returns (result, gradients).
    by_hand: bool = False

    def __post_init__(self) -> None:
        if not callable(self.function or self.build) or (self.function and self.build):
            raise TypeError("a provider is a function, Provider(function) or Provider(build=function)")

    def function_for(self, case: Case) -> Callable[..., object]:
        return self.build(case) if self.build else self.function  # type: ignore[return-value]

    def runs(self, case: Case, pass_: Pass, on_gpu: bool) -> bool:
        """Whether it competes in this pass. Optional packages are GPU libraries, so they need a GPU too."""
        if (self.gpu_only and not on_gpu) or (self.needs and not (on_gpu and importlib.util.find_spec(self.needs))):
            return False
        return self.when(case) and not (self.by_hand and pass_ == "backward")


def flag_gems(eager: Callable[..., object] | Provider) -> Provider:
    """The eager provider, with FlagGems' Triton kernels in the place of PyTorch's."""
    plain = _as_provider(eager)
    return replace(plain, context=lambda: importlib.import_module("flag_gems").use_gems(), needs="flag_gems")


def _as_provider(given: Callable[..., object] | Provider) -> Provider:
    return given if isinstance(given, Provider) else Provider(given)


@dataclass(frozen=True)
class Goal:
    """A target, which the report marks as met, missed or not measured.

    It is met if the competitor's figure over ours is `at_least`, as a geometric mean over the large cases that
    `where` accepts, or with `each` in every one. So "at most 0.6 of eager's memory" is `at_least=1 / 0.6`. A goal of
    time is judged twice: by graph replay and by the wall clock.
    """

    text: str
    at_least: float
    _: KW_ONLY
    # A provider; "best", the faster of eager and compile; or "copy", the measured copy bandwidth.
    against: str = "best"
    of: Measure = "time"
    pass_: Pass | None = None  # by default each case's last
    where: Callable[[Case], bool] = lambda case: True
    each: bool = False
    slack_us: float = 0.0  # a case that loses by no more than this counts as level
    provider: str = ""  # by default the suite's first

    def __post_init__(self) -> None:
        _check_choices("of", [self.of], Measure)


@dataclass(frozen=True)
class Suite:
    """A benchmark.

    `inputs(case)` returns the providers' positional arguments, nested in tuples, lists and dicts at will. It runs
    with the default device set to a GPU, the CPU or meta, so it names no device and reads no values. Tensors that
    require gradients get them in the backward passes, and `Parameter`s do not count as saved for backward.

    The first provider is the one under test. The one named "eager" is the baseline, and on float64 copies of the
    inputs also the oracle, unless `reference` is given. Providers return a tensor or nested tensors. One
    named "compile" takes the place of eager's function under `torch.compile`.
    """

    name: str
    _: KW_ONLY
    inputs: Callable[[Case], Sequence[object]]
    providers: Mapping[str, Callable[..., object] | Provider]
    cases: Sequence[Case]
    passes: Sequence[Pass] = ("forward",)  # the report leads with the last
    flops: Callable[[Case], Amount] | None = None  # useful ones only
    bytes: Callable[[Case], Amount] | None = None  # the least that must cross the memory bus
    description: str = ""
    goals: Sequence[Goal] = ()  # the first is the headline
    metric: Metric | None = None  # what is plotted: by default FLOP/s, else bytes/s, else time
    sweep: str = ""  # a numeric parameter: cases that differ only in it are plotted as a line
    grad_output: Callable[[Case, Tensor], Tensor] | None = None  # from a random one, such as with rows zeroed
    # For counting, which sees no values: the share of a gradient's rows that are not zero.
    nonzero_rows: Callable[[Case], float] = lambda case: 1.0
    context: Callable[[Case], AbstractContextManager[object]] = lambda case: nullcontext()  # for every provider
    reference: Callable[..., object] | Provider | None = None
    # Turns a case into the one that is checked against float64 on the same inputs, such as by removing its dropout.
    checked: Callable[[Case], Case] = lambda case: case
    needs: Sequence[str] = ()  # optional packages, without which the suite cannot run

    def __post_init__(self) -> None:
        if not self.name:
            raise ValueError("a suite needs a name")
        if "eager" not in self.providers or self.subject == "eager":
            raise ValueError(f"suite {self.name!r}: providers must list the one under test first, and an 'eager' one")
        if not self.cases or not self.passes:
            raise ValueError(f"suite {self.name!r} needs at least one case and one pass")
        _check_choices("passes", self.passes, Pass)
        _check_choices("metric", [self.plotted], Metric)
        for name in self.providers:
            self.provider(name)
        counts = Counter((case.name, case.dtype, case.role) for case in self.cases)
        if repeated := {name for (name, _, _), count in counts.items() if count > 1}:
            raise ValueError(f"suite {self.name!r}: cases of one dtype and role share the name {min(repeated)!r}")
        if self.sweep and not any(self.sweep in case.parameters for case in self.cases):
            raise ValueError(f"suite {self.name!r}: no case has the parameter {self.sweep!r} to sweep")
        for goal in self.goals:
            if unknown := {goal.against, goal.provider} - {*self.providers, "best", "compile", "copy", ""}:
                raise ValueError(f"suite {self.name!r}: a goal names {min(unknown)!r}, which is not a provider")

    @property
    def subject(self) -> str:
        """The name of the provider under test."""
        return next(iter(self.providers))

    @property
    def ours(self) -> list[str]:
        """The provider under test and its variants, such as "tilewise" and "tilewise-dense"."""
        return [name for name in self.providers if is_variant(name, self.subject)]

    @property
    def plotted(self) -> Metric:
        return self.metric or ("flops" if self.flops else "bytes" if self.bytes else "time")

    def provider(self, name: str) -> Provider:
        return _as_provider(self.providers[name])

    @property
    def oracle(self) -> Provider:
        return _as_provider(self.reference or self.providers["eager"])

    def cases_of(self, *roles: Role) -> list[Case]:
        return [case for case in self.cases if case.role in roles]

    def passes_of(self, case: Case) -> tuple[Pass, ...]:
        return tuple(case.passes or self.passes)


def is_variant(provider: str, subject: str) -> bool:
    return f"{provider}-".startswith(f"{subject}-")


def is_pin(name: str) -> bool:
    """Whether a swept name is a pin, FAMILY.FIELD, and not one of a case's own parameters."""
    return re.fullmatch(r"\w+\.\w+", name) is not None


def _check_choices(what: str, values: Sequence[object], kind: object) -> None:
    if any(value not in get_args(kind) for value in values):
        raise ValueError(f"{what} must be among {get_args(kind)}, but got {values!r}")
