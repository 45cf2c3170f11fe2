"""Models whose checkpoints and pickles, as version 0.1.0 wrote them, are in tests/nn/released.pt.

To write that file, put version 0.1.0 on the path and call `write`.
"""

from collections import namedtuple

import torch

from tilewise import nn

Pair = namedtuple("Pair", "layer scale")


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x) + 1


class Lists(nn.Module):
    def __init__(self):
        super().__init__()
        self.later = []
        self.layers = [nn.Linear(4, 4, activation="tanh")]
        self.parts = {"pair": Pair(nn.Linear(4, 4), 3), "log": []}

    def forward(self, x):
        pair = self.parts["pair"]
        return pair.layer(self.layers[0](x)) * pair.scale


@nn.sequential
class InOrder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.again = [self.first, torch.sin]
        self.layers = [nn.Linear(4, 4), torch.cos]
        self.net = nn.Sequential(*self.layers)


def negate(module, inputs, output):
    return -output


def layers():
    return nn.Sequential(
        nn.Conv1d(2, 2, 1, activation="relu", algorithm="implicit"),
        nn.BatchNorm1d(2, activation="silu"),
        nn.Residual(nn.ConvTranspose1d(2, 2, 1, activation="tanh"), nn.Linear(4, 4)),
        nn.LayerNorm(4, activation="elu"),
        nn.Linear(4, 8, activation="gelu"),
        nn.GLU(activation="silu"),
        nn.GLU(),
    )


def lazy():
    return nn.Sequential(nn.LazyConv1d(2, 1, activation="tanh"), nn.LazyLinear(3, activation="relu"))


BUILDERS = {"layers": layers, "lists": Lists, "in order": InOrder, "lazy": lazy}


def write(path):
    torch.manual_seed(0)
    x = torch.randn(3, 2, 4)
    models = {name: build() for name, build in BUILDERS.items()}
    models["subclass"] = Doubled(4, 4, activation="relu")
    models["hooked"] = nn.Linear(4, 4, activation="relu")
    models["hooked"].register_forward_hook(negate)
    for model in models.values():
        model(x)
    outputs = {name: model.eval()(x).detach() for name, model in models.items()}
    checkpoints = {name: model.state_dict() for name, model in models.items()}
    torch.save({"x": x, "models": models, "checkpoints": checkpoints, "outputs": outputs, "unused": lazy()}, path)
