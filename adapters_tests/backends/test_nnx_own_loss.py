"""The loss of NNX's introduction: a dict batch, random streams, and logits beside the loss."""

import numpy as np
import optax
import pytest
from flax import nnx

import adapters
from adapters_tests.tools import assert_close, batches, points

X, Y = points(32)
DATA = [{"image": x, "label": y} for x, y in batches(X, Y)]


class Net(nnx.Module):
    def __init__(self, rate):
        rngs = nnx.Rngs(0)
        self.first, self.last = nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, 3, rngs=rngs)
        self.norm, self.drop = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(rate)

    def __call__(self, x, rngs=None):
        return self.last(nnx.relu(self.drop(self.norm(self.first(x)), rngs=rngs)))


def loss_fn(model: Net, batch, rngs: nnx.Rngs | None = None):
    scores = model(batch["image"], rngs)
    return optax.softmax_cross_entropy_with_integer_labels(scores, batch["label"]).mean(), scores


@pytest.mark.parametrize("metrics", [None, ["accuracy"]])
def test_it_trains_unchanged_and_equals_its_own_loop(metrics):
    net = Net(0.0)
    model = adapters.Model(net, loss_fn, metrics, optax.sgd(0.1, 0.9))
    history = model.fit(DATA, epochs=2, log_every=1, verbose=0)

    @nnx.jit
    def step(net, optimizer, batch):
        (loss, scores), grads = nnx.value_and_grad(loss_fn, has_aux=True)(net, batch)
        optimizer.update(net, grads)
        return loss, (scores.argmax(-1) == batch["label"]).mean()

    optimizer = nnx.Optimizer(net, optax.sgd(0.1, 0.9), wrt=nnx.Param)
    losses, hits = np.transpose([step(net, optimizer, batch) for batch in DATA * 2])
    assert_close(history.steps["loss"], list(losses))
    assert not metrics or history.steps["accuracy"] == list(hits)
    assert_close(nnx.state(model.to_module()), nnx.state(net))


def test_its_streams_are_new_at_each_step():
    model = adapters.Model(Net(0.5), loss_fn, optimizer=optax.sgd(0.0))
    assert len(set(model.fit(DATA[:1], max_steps=3, log_every=1, verbose=0).steps["loss"])) == 3
