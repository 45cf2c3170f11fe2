"""The DCGAN and the text classifier train through the kernels. They run in this process, which has the imports."""

import gc
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from helpers import DEVICE, names
from tilewise.kernels.runtime import pinned, recording

EXAMPLES = Path(__file__).parents[2] / "examples"


class LiveMemory(TorchDispatchMode):
    """Follows every storage that is made, those that only autograd holds included."""

    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in torch.utils._pytree.tree_leaves(result):
            if type(tensor) is torch.Tensor:
                self.sizes[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return result

    @property
    def nbytes(self):
        return sum(size for storage, size in self.sizes.items() if not storage.expired())


def run(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_the_dcgan_follows_pytorch_in_flat_memory():
    example = runpy.run_path(str(EXAMPLES / "dcgan.py"))

    def steps():
        torch.manual_seed(0)
        return example["train"](example["make_generator"](4).to(DEVICE), example["make_critic"](4).to(DEVICE), 3, 4)

    found, live = [], []
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with torch.autograd.forward_ad.dual_level(), recording() as launches:  # which selects the references
            expected = list(steps())
        assert not launches
        with LiveMemory() as memory:
            for losses in steps():
                gc.collect()
                found.append(losses)
                live.append(memory.nbytes)
    torch.testing.assert_close(torch.tensor(found), torch.tensor(expected), rtol=1e-3, atol=1e-4)
    assert live[0] == live[1] == live[2] > 0


def test_the_dcgan_draws_its_samples(monkeypatch, tmp_path):
    with recording() as launches:
        run("dcgan.py", monkeypatch, "--steps=1", "--batch=2", "--width=2", "--plot", tmp_path / "samples.png")
    assert {"normalize", "row_gradients", "column_gradients"} <= set(names(launches))
    assert (tmp_path / "samples.png").stat().st_size > 1000


def test_the_padded_text_model_follows_its_original(monkeypatch, capsys):
    with pinned("zero_rows", scan=True), recording() as launches:  # these layers are too small to scan by themselves
        run("finetune_text.py", monkeypatch, "--steps=3", "--batch=4")
    output = capsys.readouterr().out
    rows = [tuple(map(float, row)) for row in re.findall(r"^ +\d+ +(\S+) +(\S+)$", output, re.MULTILINE)]
    ours, theirs = zip(*rows, strict=True)
    assert len(ours) == 3
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert int(re.search(r"(\d+)% of the tokens", output)[1]) > 10
    assert {"compact", "normalize"} <= set(names(launches))
