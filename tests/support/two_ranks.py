"""DDP, FSDP2 and DTensor operands on two CPU processes. Takes the path of a file for them to meet through."""

import copy
import multiprocessing
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import tilewise
from tilewise.kernels.runtime import recording
from tilewise.nn import functional as F

TF = torch.nn.functional


def check_training(wrap, rank):
    """Steps on half a batch each must match one process's steps on all of it, in torch.nn."""
    torch.manual_seed(0)
    layers = torch.nn
    whole = layers.Sequential(layers.Linear(8, 16), layers.GELU(), layers.LayerNorm(16), layers.Linear(16, 4))
    model = wrap(tilewise.convert(copy.deepcopy(whole)))
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, whole)]
    for _ in range(3):
        x, target = torch.randn(8, 8), torch.randint(4, (8,))
        with recording() as launches:
            F.cross_entropy(model(x[rank::2]), target[rank::2]).backward()
        assert {"pointer_matmul_kernel", "column_gradients_kernel"} <= {launch.name for launch in launches}
        TF.cross_entropy(whole(x), target).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    found = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    torch.testing.assert_close(found, list(whole.parameters()))


def shard(model, mesh):
    for module in (model[0], model[2], model):  # the inner two free their weights between forward and backward
        fully_shard(module, mesh=mesh)
    return model


def check_dtensor(mesh):
    torch.manual_seed(0)
    x, weight = torch.randn(4, 8), torch.randn(6, 8, requires_grad=True)
    expected = TF.layer_norm(TF.linear(x, weight).relu(), (6,)).softmax(1)
    shared = distribute_tensor(weight.detach(), mesh, [Replicate()]).requires_grad_()
    with recording() as launches:
        y = F.softmax(
            F.layer_norm(F.linear(distribute_tensor(x, mesh, [Shard(0)]), shared, activation="relu"), (6,)), 1
        )
        y.square().sum().backward()
    assert not launches
    torch.testing.assert_close(y.full_tensor(), expected)
    torch.testing.assert_close(shared.grad.full_tensor(), torch.autograd.grad(expected.square().sum(), weight)[0])


def work(rank):
    options = {"rank": rank, "world_size": 2, "timeout": timedelta(seconds=120)}
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", **options)
    mesh = init_device_mesh("cpu", (2,))
    check_training(torch.nn.parallel.DistributedDataParallel, rank)
    check_training(lambda model: shard(model, mesh), rank)
    check_dtensor(mesh)
    print(f"rank {rank} agrees", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    # Forking shares the imports, which take longer than the training.
    ranks = [multiprocessing.get_context("fork").Process(target=work, args=(rank,)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
