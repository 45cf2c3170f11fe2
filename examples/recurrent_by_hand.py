"""Train a recurrent network through time on level 1 alone: no autograd, no modules, and no allocation in the loop.

    python examples/recurrent_by_hand.py

The network reads a noisy sine wave and predicts its next clean value:

    h[t] = tanh(x[t] @ w_in.T + h[t - 1] @ w_hidden.T + b_hidden)
    y[t] = h[t] @ w_out.T + b_out

Without a GPU the kernels run in Triton's interpreter.
"""

import os

import torch
from torch import Tensor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before Triton is imported

from tilewise import kernels


class Recurrent:
    """The parameters, their gradients, and every buffer that a step needs, for x [steps, batch, features]."""

    def __init__(self, steps: int, batch: int, features: int, width: int, device: str) -> None:
        shapes = {
            "w_in": (width, features),
            "w_hidden": (width, width),
            "b_hidden": (width,),
            "w_out": (features, width),
            "b_out": (features,),
        }
        with torch.device(device):
            self.parameters = {name: (2 * torch.rand(shape) - 1) / width**0.5 for name, shape in shapes.items()}
            self.gradients = {name: torch.empty(shape) for name, shape in shapes.items()}
            self.h = torch.zeros(steps + 1, batch, width)  # h[0] is the state before the first input
            self.dh = torch.empty(steps, batch, width)
            self.error = torch.empty(steps, batch, features)
        self.workspace = kernels.Workspace()

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        """The predictions minus `target`."""
        p, h, workspace = self.parameters, self.h, self.workspace
        # What does not depend on the previous state is one product for all time steps.
        kernels.linear(x, p["w_in"], p["b_hidden"], out=h[1:], workspace=workspace)
        for t in range(len(x)):
            now = h[t + 1]
            kernels.linear(h[t], p["w_hidden"], activation="tanh", residual=now, out=now, workspace=workspace)
        error = kernels.multiply(target, -1.0, out=self.error)
        return kernels.linear(h[1:], p["w_out"], p["b_out"], residual=error, out=error, workspace=workspace)

    def backward(self, x: Tensor) -> None:
        """Fill `gradients` for the loss sum(error ** 2) / 2, whose derivative is the error itself."""
        p, g, h, dh, workspace = self.parameters, self.gradients, self.h, self.dh, self.workspace
        kernels.linear_backward(self.error, h[1:], p["w_out"], out=(dh, g["w_out"], g["b_out"]), workspace=workspace)
        for t in reversed(range(len(x))):
            # In place, dh[t] becomes the gradient before tanh, whose derivative needs only its output.
            kernels.activate_backward(dh[t], h[t + 1], "tanh", out=dh[t])
            if t > 0:
                out = (dh[t - 1], None, None)
                kernels.linear_backward(dh[t], h[t], p["w_hidden"], out=out, accumulate=True, workspace=workspace)
        kernels.linear_backward(dh, h[:-1], p["w_hidden"], out=(None, g["w_hidden"], None), workspace=workspace)
        kernels.linear_backward(dh, x, p["w_in"], out=(None, g["w_in"], g["b_hidden"]), workspace=workspace)

    def step(self, x: Tensor, target: Tensor, rate: float) -> None:
        """One step of gradient descent on the mean of the loss."""
        self.forward(x, target)
        self.backward(x)
        for name, parameter in self.parameters.items():
            gradient = self.gradients[name]
            kernels.add(parameter, kernels.multiply(gradient, -rate / target.numel(), out=gradient), out=parameter)


def waves(steps: int, batch: int, device: str) -> tuple[Tensor, Tensor]:
    """Noisy sine waves [steps, batch, 1], and their next clean values."""
    time = torch.arange(steps + 1, device=device)[:, None, None]
    clean = torch.sin(0.5 * time + 2 * torch.pi * torch.rand(batch, 1, device=device))
    return clean[:-1] + 0.1 * torch.randn(steps, batch, 1, device=device), clean[1:]


def main() -> None:
    torch.manual_seed(0)
    x, target = waves(steps=8, batch=32, device=DEVICE)
    network = Recurrent(*x.shape, width=16, device=DEVICE)
    for step in range(41):
        network.step(x, target, rate=0.5)
        if step % 10 == 0:
            print(f"step {step:3}: mean squared error {network.error.square().mean():.4f}")


if __name__ == "__main__":
    main()
