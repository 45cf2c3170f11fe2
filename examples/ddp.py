"""Train a converted model on several processes, with PyTorch's DistributedDataParallel.

    torchrun --nproc-per-node=2 examples/ddp.py [--epochs 5]

Each process takes one GPU. Without GPUs they run the kernels in Triton's interpreter.
"""

import argparse
import os

import torch
import torch.distributed as dist

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before Triton is imported

from sklearn.datasets import load_digits

import tilewise
from tilewise.nn import functional as F


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun, as in: torchrun --nproc-per-node=2 examples/ddp.py")

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, world = dist.get_rank(), dist.get_world_size()

    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 8 - 1, dtype=torch.float32).to(device), torch.tensor(digits).to(device)
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.Linear(64, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 10)).to(device)
    model = nn.parallel.DistributedDataParallel(tilewise.convert(model))  # the only change
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-2)

    for epoch in range(1, options.epochs + 1):
        # Every process draws the same order, and takes its own share of each batch.
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(epoch))
        batches = order[: len(order) // 256 * 256].view(-1, 256)[:, rank::world]
        total = torch.zeros((), device=device)
        for batch in batches:
            loss = F.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        dist.all_reduce(total)
        if rank == 0:
            print(f"epoch {epoch}: loss {total.item() / world / len(batches):.4f}")

    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    copies = [torch.empty_like(weights) for _ in range(world)]
    dist.all_gather(copies, weights)
    if rank == 0:
        same = all(torch.equal(weights, other) for other in copies)
        print(f"{world} processes hold {'the same' if same else 'different'} weights")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
