"""What only a GPU's launches and graphs can show."""

import pytest
import torch
import triton

from helpers import needs_gpu, randn
from tilewise import kernels
from tilewise.nn import functional as F

pytestmark = needs_gpu


def test_a_workspace_that_grows_under_capture_keeps_what_the_graph_uses():
    small, large = (randn(rows, 64) for rows in (4096, 65536))
    kernels.batch_norm(large, None, None, training=True)  # the kernels are loaded before the capture
    workspace, graph = kernels.Workspace(), torch.cuda.CUDAGraph()
    expected = kernels.batch_norm(small, None, None, training=True, workspace=workspace)
    held = workspace.nbytes
    with torch.cuda.graph(graph):
        y = kernels.batch_norm(small[:-1].clone(), None, None, training=True, workspace=workspace)
        workspace.reserve(16 * held, small.device)
    assert held and workspace.nbytes == 17 * held
    graph.replay()
    torch.testing.assert_close(y, expected[:-1], rtol=0.01, atol=0.01)


def test_triton_s_launch_hooks_hear_of_every_launch():
    x, heard = randn(64), []
    for _ in range(3):
        F.relu(x)
    hook = lambda metadata: heard.append(metadata.get()["name"])  # noqa: E731
    triton.knobs.runtime.launch_enter_hook.add(hook)
    try:
        for _ in range(3):
            F.relu(x)
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(hook)
    assert heard == ["activate_kernel"] * 3


@pytest.mark.parametrize("call", [F.silu, lambda x: F.softmax(x, -1), lambda x: F.layer_norm(x, (48,))])
def test_a_compile_hook_hears_of_a_new_variant(call, monkeypatch):
    heard = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **facts: heard.append(facts["key"]))
    call(randn(3 * 48 + 1, dtype=torch.float16)[1:].view(3, 48).T.contiguous().T.flip(0)[::2])
    assert heard
