"""What `convert` needs of Dynamo, PyTorch's reader of Python, beyond `torch.compile`. All of it is private there.

Importing Dynamo takes seconds, so that waits until something is traced.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial, partialmethod
from types import CodeType, FunctionType
from typing import Any, Protocol, TypeVar
from unittest import mock

import torch
from torch.fx import GraphModule

F = TypeVar("F", bound=Callable[..., object])
Backend = Callable[[GraphModule, Sequence[object]], Callable[..., object]]

_eval_frame: Any = torch._C._dynamo.eval_frame
_Strategy, _Action = _eval_frame._FrameExecStrategy, _eval_frame._FrameAction

# Sets what this thread offers each new Python frame to, and returns what it did before. None offers them to nobody.
set_frame_compiler: Callable[[object], object] = _eval_frame.set_eval_frame

_OPTIONS = {
    "skip_nnmodule_hook_guards": False,  # notice a hook that is added later
    "skip_tensor_guards_with_matching_dict_tags": False,  # and a parameter that is frozen or cast
    "specialize_float": True,  # a rate stays a number
    "capture_autograd_function": False,  # a traced backward would miss later changes, and has no second derivative
    "trace_numpy": False,  # its imitation of NumPy has other dtypes and random numbers
    "rewrite_assert_with_torch_assert": False,  # that would raise another exception
    "optimize_ddp": False,  # our autograd nodes are small enough for DDP to overlap
    "recompile_limit": 4096,  # these count all models together, so `Judge.admits` keeps the limit
    "accumulated_recompile_limit": 4096,
}
# While `convert` traces, `torch.compiler.is_compiling()` is False, except in these packages. They ask only in order to
# choose code that Dynamo can follow, and that computes the same.
_SEE_COMPILING = ("torch.", "tilewise.", "transformers.", "kernels.")
_NEVER_SEE_COMPILING = "transformers.models."  # where Mamba would choose a scan that only Inductor runs well
# It is also False in all that these call, or transformers would build a dense mask and leave causal flash attention.
_MAKE_MASKS = ("transformers.masking_utils", "transformers.modeling_attn_mask_utils")


class Judge(Protocol):
    def admits(self, code: CodeType, module: torch.nn.Module | None, wrapped: Sequence[CodeType]) -> bool:
        """Whether to compile a frame that has no compiled code yet. If not, it runs as written.

        The functions of one decorator share their code, and differ in what they have `wrapped`.
        """

    def failed(self, code: CodeType, reason: str) -> None:
        """A frame could not be compiled, and runs as written."""


class FrameCompiler:
    """For `set_frame_compiler`. Unlike `torch.compile`'s, its options hold only while it compiles."""

    def __init__(self, backend: Backend, judge: Judge) -> None:
        self.backend, self.judge = backend, judge

    @cached_property
    def compile(self) -> Callable[..., Any]:
        from torch._dynamo import convert_frame, hooks

        converter = convert_frame.convert_frame(self.backend, hooks.Hooks())  # type: ignore[arg-type]
        return convert_frame.catch_errors_wrapper(converter, hooks.Hooks())

    def __call__(self, frame: Any, *caches: object) -> object:
        from torch._dynamo import trace_rules
        from torch._dynamo.types import ConvertFrameReturn

        if trace_rules.check(frame.f_code):  # PyTorch's own code, which Dynamo only passes through
            return self.compile(frame, *caches)
        if frame.f_globals.get("__name__", "").startswith((*_MAKE_MASKS, "tilewise.kernels.", "tilewise.autograd.")):
            return ConvertFrameReturn(_Strategy(_Action.SKIP, _Action.SKIP), apply_to_code=False)
        wrapped = [x.__code__ for x in frame.f_locals.values() if type(x) is FunctionType]
        if self.judge.admits(frame.f_code, module := module_among(frame.f_locals), wrapped):
            try:
                with _as_in_eager():
                    result = self.compile(frame, *caches)
                if result.guarded_code is not None or module is None:
                    return result
                # Dynamo would give up this code for good, and so for all other models of the class too.
                self.judge.failed(frame.f_code, "its graph is empty, or breaks inside a loop or a `try`")
            except Exception as error:
                self.judge.failed(frame.f_code, str(getattr(error, "inner_exception", error)).strip().split("\n")[0])
        return ConvertFrameReturn(apply_to_code=False)


def module_among(variables: Mapping[str, object], default: Any = None) -> Any:
    """The module whose method a frame runs. A decorator's wrapper has it first among its `*args`."""
    values = [variables.get("self"), *variables.values()]
    firsts = (x[0] if type(x) is tuple and x else x for x in values)
    return next((x for x in firsts if isinstance(x, torch.nn.Module)), default)


@contextmanager
def _as_in_eager() -> Iterator[None]:
    """Dynamo's options and patches with which a graph computes what eager code does."""
    from torch._dynamo import config, convert_frame, variables
    from torch._subclasses.fake_tensor import fake_tensor_tls

    answers = partial(_eager_answers, variables.torch.tracing_state_functions())
    logger = variables.misc.LoggingLoggerVariable
    with (
        convert_frame.compile_lock,  # the patches hold for all threads
        warnings.catch_warnings(),
        config.patch(_OPTIONS),  # type: ignore[attr-defined]
        mock.patch.object(variables.torch, "tracing_state_functions", answers),
        mock.patch.object(variables.builder, "make_dupe_guard", _still_the_same),
        # Dynamo would shuffle once, while it traces.
        mock.patch.object(variables.misc.RandomVariable, "is_supported_random_obj", lambda _: False),
        # In torch 2.11, `torch.tensor(..., device="meta")` is never fake, which `explain` would stumble on.
        mock.patch.object(fake_tensor_tls, "allow_non_fake_inputs_override", True),
        mock.patch.object(logger, "call_method", partialmethod(_log_once, logger.call_method)),
        # Its advice is for users of `torch.compile`. `explain` says where a graph breaks.
        mock.patch.object(variables.tensor.TensorVariable, "_warn_capture_scalar_outputs", lambda *_: None),
    ):
        warnings.filterwarnings("ignore", module="torch._dynamo")
        yield


def _still_the_same(source: object, first: object) -> object:
    """The guard for an object that is reached a second way. Dynamo has none if only one way starts at a global."""
    from torch._dynamo.guards import GuardBuilder

    return partial(GuardBuilder.DUPLICATE_INPUT, source_b=first) if first and first != source else None  # type: ignore[arg-type]


def _log_once(logger: Any, trace: Callable[..., object], frame: object, name: str, args: Any, kwargs: Any) -> object:
    """A logger's cached method, such as transformers' `warning_once`, runs now, and so does not break the graph."""
    from torch._dynamo.variables import ConstantVariable

    method = getattr(logger.value, name, None)
    if not hasattr(method, "cache_info") or kwargs or not all(x.is_python_constant() for x in args):
        return trace(logger, frame, name, args, kwargs)
    return ConstantVariable.create(method(*[x.as_python_constant() for x in args]))  # type: ignore[misc]


def _eager_answers(answers: dict[Any, Any]) -> dict[Any, Any]:
    """Dynamo's answers to `is_compiling()` and its kin, made False so that code acts as it does without `convert`."""
    frame, callers = _frame(), []
    while frame is not None:
        # transformers then skips a query that Dynamo cannot trace. It goes on to read values, and so to plain Python.
        if frame.f_code.co_name.endswith("_stream_capturing"):
            return answers
        if frame.f_code.co_name != "is_torchdynamo_compiling":  # transformers' way to ask
            callers.append(frame.f_globals.get("__name__", ""))
        frame = frame.parent
    sees_compiling = f"{callers[0]}.".startswith(_SEE_COMPILING) and not callers[0].startswith(_NEVER_SEE_COMPILING)
    if sees_compiling and set(callers).isdisjoint(_MAKE_MASKS):
        return answers
    return {question: answer and False for question, answer in answers.items()}


def untraced(function: F) -> F:
    """Dynamo starts no graph in this function, but still follows a call of it from a traced one."""
    _eval_frame.set_code_exec_strategy(function.__code__, _Strategy(_Action.SKIP, _Action.DEFAULT))
    return function


# The rest is for use while Dynamo traces.


def tracer() -> Any:
    """Its `f_locals` are the variables of the frame that is being compiled, and its `output` builds the graph."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx()


def _frame() -> Any:
    return tracer().output.current_tx


def traced_variable(name: str, up: int = 0) -> object:
    """The object that a variable stands for in the function that is being traced, or in one of its callers."""
    frame = _frame()
    for _ in range(up):
        frame = frame.parent
    variable = frame and frame.symbolic_locals.get(name)
    if type(variable).__name__ == "CellVariable":
        variable = frame.output.side_effects.load_cell(variable)
    return variable and getattr(variable.realize(), "value", None)


def before_backend(change: Callable[[GraphModule], None], instead: Callable[[GraphModule], object]) -> None:
    """Have the graph changed before the backend gets it, whichever that is.

    If that is Inductor without a mode or options, `instead` may give a function to take its place.
    """
    output = tracer().output
    given, innermost = output.compiler_fn, backend()
    is_default = isinstance(innermost, torch._TorchCompileInductorWrapper) and not innermost.config

    def changing(module: GraphModule, inputs: Sequence[object]) -> object:
        change(module)
        return (is_default and instead(module)) or given(module, inputs)

    output.compiler_fn, changing.__wrapped__ = changing, given  # type: ignore[attr-defined]


def backend() -> object:
    """The backend that `torch.compile` was given, without its wrappers."""
    found = tracer().output.compiler_fn
    for wrapped in ("__wrapped__", "_torchdynamo_orig_backend", "compiler_fn"):
        found = vars(found).get(wrapped, found) if hasattr(found, "__dict__") else found
    return found


def module_ids(node: torch.fx.Node) -> list[int]:
    """The ids of the modules in whose calls a node was traced, innermost first, without the compiled frame's own."""
    keys = [key.partition("@")[0] for key in reversed(node.meta.get("nn_module_stack", {}))]
    return [int(key) for key in keys if key.isdigit()]


def graph_break_of(module: GraphModule) -> str | None:
    """Where and why the graph ends before its function does."""
    end: Any = getattr(module, "compile_subgraph_reason", None)
    if end is None or not end.graph_break or not end.user_stack:
        return None
    place = end.user_stack[-1]
    return f"`{place.line or place.name}` (line {place.lineno} of {place.name}): {end.reason.splitlines()[0]}"


def is_whole_function(module: GraphModule) -> bool:
    """Whether the graph neither ends at a break, nor follows one."""
    return graph_break_of(module) is None and "resume_in" not in tracer().f_code.co_name


def changes_mode(node: torch.fx.Node) -> bool:
    return getattr(node.target, "__name__", "") in ("_set_grad_enabled", "_enter_autocast")


def is_checkpoint(node: torch.fx.Node) -> bool:
    """Its first argument is the checkpointed function's graph. Only AOTAutograd would recompute that."""
    return getattr(node.target, "__name__", "") == "tag_activation_checkpoint"


def checkpoint_options(body: GraphModule) -> dict[str, object]:
    """The arguments of `checkpoint` that Dynamo has moved from the call to its body."""
    return {"context_fn": body.meta["_checkpoint_context_fn"]} if "_checkpoint_context_fn" in body.meta else {}


def inductor(module: GraphModule, inputs: Sequence[Any], mode: str | None, options: Mapping[str, Any]) -> Any:
    from torch import _inductor

    return _inductor.compile(module, list(inputs), _inductor.list_mode_options(mode or "default") | dict(options))
