import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch import nn

import adapters
from adapters_tests.tools import by_path
from adapters_tests.zoo import methods_and_attributes

BODY = ["hidden", "norm"]


def seeded(make):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return make()


class Classifier(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.hidden, self.norm = nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8)
        self.dropout, self.out = nn.Dropout(dropout), nn.Linear(8, 3)

    def forward(self, x):
        return self.out(self.dropout(self.norm(self.hidden(x)).relu()))


class Reporter(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        adapters.add_loss("activity", y.square().mean(-1))
        adapters.add_metric("size", y.abs().mean(-1))
        return y


class TwoWay(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 3), nn.Linear(2, 3)])
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, a, b):
        self.calls = self.calls + 1
        h = nn.functional.dropout(self.layers[0](a), 0.5, self.training)
        return {"sum": h + self.layers[1](b), "parts": (h, b)}


def classifier(dropout=0.0):
    return seeded(lambda: Classifier(dropout))


def dropper():
    return nn.Dropout(0.5)


class RunningMean(nn.Module):
    def forward(self, x):
        return x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None]


def tagger(classes):
    return seeded(lambda: nn.Sequential(nn.Embedding(50, 8), RunningMean(), nn.Linear(8, classes)))


def reporter():
    return seeded(lambda: Reporter(4, 3))


def custom(call, inner=None, **members):
    methods, attributes = methods_and_attributes(members)
    module = type("Custom", (nn.Module,), {"forward": call, **methods})()
    module.dense = seeded(lambda: nn.Linear(4, 4))
    for name, value in (attributes | ({"inner": custom(**inner)} if inner else {})).items():
        setattr(module, name, value)
    return module


def hand_written(params, states, batches, optimizer):
    """PyTorch gives the gradients, and Optax the updates."""
    net, weights = classifier(), by_path(params)

    def load(arrays):
        tensors = {p.replace("/", "."): torch.tensor(np.asarray(a)) for p, a in arrays.items()}
        net.load_state_dict(tensors, strict=False)

    load(weights | by_path(states))
    opt_state = optimizer.init(weights)
    for x, y in batches:
        net.zero_grad()
        nn.functional.cross_entropy(net(torch.tensor(x)), torch.tensor(y).long()).backward()
        grads = {n.replace(".", "/"): jnp.array(p.grad.numpy()) for n, p in net.named_parameters()}
        updates, opt_state = optimizer.update(grads, opt_state, weights)
        load(weights := optax.apply_updates(weights, updates))
    return lambda x: call_native(net.eval(), x)


def call_native(module, x):
    assert isinstance(module, Classifier)
    return module(torch.tensor(np.asarray(x))).detach().numpy()


X = jnp.linspace(-1, 2, 24).reshape(6, 4)
CASES = {
    "classifier": lambda: (classifier(0.5), (X,)),
    "several inputs and outputs": lambda: (seeded(TwoWay), (X, X[:, :2])),
}
