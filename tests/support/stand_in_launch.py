"""Run without the interpreter: compares our two fast ways to launch with `kernel[grid](...)`, at the driver."""

import contextlib
from types import SimpleNamespace

import torch

from tilewise import kernels
from tilewise.kernels.runtime import H100, dispatch, internals, offline, pinned, recorder, recording, use_target

received = []


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.data_ptr()
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    if hasattr(value, "padding"):  # a tensor descriptor
        return value.base.data_ptr(), list(value.shape), list(value.strides), value.padding
    return value


class Driver(offline.StandInDriver):
    utils = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": H100.shared_memory},
        load_binary=lambda name, binary, *_: (1, hash(binary), 0, 0, 1024),
        unload_module=lambda module: None,
    )

    def get_current_device(self):
        return -1

    def launcher_cls(self, source, metadata):
        return lambda *args: received.append(plain(args[:6] + args[9:]))  # all but the profiling hooks


def launched(function):
    received.clear()
    function()
    return received[:]


dispatch.INTERPRETING = True  # let CPU tensors through to the launch
torch.cuda.device = lambda index: contextlib.nullcontext()
torch.cuda.set_device = torch.cuda._exchange_device = lambda index: index
internals.gpu_state = lambda: (lambda: -1, lambda index: 0)
recorder.runs_directly = lambda device: True

flat = torch.empty(2**16, dtype=torch.bfloat16)
w, y = flat.new_empty(64, 64), flat.new_empty(32, 64)
with offline.using_driver(Driver(H100)), use_target(H100), pinned("matmul", algorithm="persistent"):
    for call in (
        lambda: kernels.linear(flat[:2048].view(32, 64), w, activation="elu", out=y),
        lambda: kernels.activate(flat[:2048].view(32, 64), "relu", out=y),
        lambda: kernels.activate(flat[1:2049].view(32, 64), "relu", out=y),  # misaligned, so another kernel
    ):
        with recording() as launches:
            direct = launched(call)
        (one,) = launches
        usual = launched(lambda one=one: one.kernel[one.grid](*one.triton_arguments(), **one.options))
        assert len(usual) == 1
        assert direct == launched(call) == launched(call) == usual
print("same")
