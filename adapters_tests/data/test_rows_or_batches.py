"""Streams and lists whose items could be rows, batches or inputs."""

from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest

import adapters
from adapters import nn
from adapters_tests.tools import assert_close, batches, identity, linear, points

X, Y = points(40)
T = X[:, 0] * 2
TOKENS = np.random.default_rng(0).integers(0, 5, (8, 9))
IDS, CLASSES = TOKENS.ravel(), TOKENS[::-1].ravel()
CALLS = {
    "fit": lambda model, data: model.fit(data, verbose=0),
    "evaluate": lambda model, data: model.evaluate(data, verbose=0),
    "predict": lambda model, data: model.predict(data, verbose=0),
}


def lookup():
    return adapters.Model(nn.Embedding(5, 5), "crossentropy", optimizer=optax.sgd(0.1))


@pytest.mark.parametrize("call", CALLS)
def test_flat_integers_are_asked_about(call):
    model = lookup()
    with pytest.raises(ValueError, match=r"could be single rows.*np\.stack.*lambda: iter\(data\)"):
        CALLS[call](model, batches(IDS, CLASSES, size=9))


def test_a_function_states_that_flat_integers_are_batches():
    model, expected = lookup(), lookup()
    model.fit(lambda: iter(batches(IDS, CLASSES, size=9)), verbose=0)
    expected.fit(IDS, CLASSES, batch_size=9, shuffle=False, verbose=0)
    assert_close(model.params, expected.params)


def test_the_training_data_tells_how_to_read_the_validation_data():
    model, flat = lookup(), batches(IDS, CLASSES, size=9)
    with pytest.raises(ValueError, match=r"validation_data.*one more axis"):
        model.fit(TOKENS, TOKENS, validation_data=lambda: iter(flat))
    model = lookup()
    history = model.fit(IDS, CLASSES, batch_size=4, validation_data=flat, verbose=0).history
    assert history["val_loss"] == pytest.approx([model.evaluate(IDS, CLASSES)["loss"]])


def test_shifted_labels_overrule_a_function_and_a_built_model_overrules_them():
    model = lookup()

    def rows():
        return ((row[:-1], row[1:]) for row in TOKENS)

    with pytest.raises(ValueError, match=r"shifted by one.*model\.init\(x\)"):
        model.fit(rows)
    model.init(IDS)
    model.fit(rows, verbose=0)
    assert model.step == 8


def test_a_source_and_a_target_of_other_lengths_are_no_graph():
    model = adapters.Model(lambda source, target: target + source.sum(-1, keepdims=True), "mse")
    with pytest.raises(ValueError, match="could be single rows"):
        model.evaluate([((row, row[:4]), row[4:8]) for row in TOKENS])


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("stream", [list, lambda rows: lambda: iter(rows)])
def test_the_weights_show_that_flat_floats_are_features(call, stream):
    model = adapters.Model(
        lambda params, x: x @ params, "mse", None, optax.sgd(0.1), params=np.eye(4)
    )
    with pytest.raises(ValueError, match=r"single rows.*features"):
        CALLS[call](model, stream(list(zip(X, X, strict=True))))


def test_dicts_of_single_numbers_are_asked_about():
    with pytest.raises(ValueError, match="could be single rows"):
        adapters.Model(lambda a, b: a + b).predict([{"a": 1.0, "b": 2.0}] * 3)


def test_dict_rows_beside_labels_get_advice_that_works():
    x = [{"x": row} for row in X]
    with pytest.raises(ValueError, match=r"np\.stack\(\[row\[key\] for row in x\]\)"):
        linear().evaluate(x, T)
    stacked = {key: np.stack([row[key] for row in x]) for key in x[0]}
    assert linear().evaluate(stacked, T) == linear().evaluate(X, T)


def test_flat_floats_are_batches_though_a_weight_has_their_length():
    def make():
        curve = lambda params, x: jax.numpy.tanh(x[:, None] * params).sum(1)  # noqa: E731
        return adapters.Model(curve, "mse", optimizer=optax.sgd(0.1), params=T[:8])

    model, expected = make(), make()
    model.fit(batches(T[:-1], T[1:], size=8), verbose=0)
    expected.fit(T[:-1], T[1:], batch_size=8, shuffle=False, verbose=0)
    assert_close(model.params, expected.params)


class Graph(NamedTuple):
    nodes: Any
    senders: Any
    receivers: Any


@pytest.mark.parametrize("kind", [Graph._make, lambda arrays: (arrays,)])
def test_graphs_of_integers_are_batches(kind):
    def degrees(graph):
        nodes, senders, receivers = graph
        return jax.ops.segment_sum(nodes[senders], receivers, len(nodes))

    graph = kind((np.array([7, 8, 9]), np.array([0, 1]), np.array([1, 2])))
    assert adapters.Model(degrees).predict([(graph,)] * 2).tolist() == [0, 7, 8] * 2


def test_frames_of_integers_are_batches():
    frames = iter([pd.DataFrame({"user": [1, 2], "item": [3, 4]})] * 2)
    assert adapters.Model(lambda user, item: user + item).predict(frames).tolist() == [4, 6] * 2


@pytest.fixture(params=[pd.DataFrame, pl.DataFrame])
def frame(request):
    return lambda x, names="abcd", **more: request.param(dict(zip(names, x.T, strict=True)) | more)


@pytest.mark.parametrize("size", [20, 16, 40])
def test_frames_with_their_labels_are_batches(frame, size):
    frames = [frame(x, t=t) for x, t in batches(X, T, size=size)]
    model, fit = linear(), {"epochs": 2, "verbose": 0}
    expected = linear().fit(X, T, batch_size=size, shuffle=False, validation_data=(X, T), **fit)
    assert_close(model.fit(frames, "t", validation_data=frames, **fit).history, expected.history)
    assert_close(model.predict(frames), model.predict(X))


@pytest.mark.parametrize("names", ["abcd", "efgh"])
def test_frames_fill_several_inputs(frame, names):
    model = adapters.Model(lambda left, right: (left - right)[:, 0], "mse")
    frames = [frame(X), frame(-X, names)]
    assert model.evaluate(frames, T)["loss"] == 0
    assert_close(model.predict(frames), T)


def test_frames_with_a_label_each_are_examples_whose_columns_go_by_name(frame):
    windows = [frame(X[:20]), frame(X[20:, ::-1], "dcba")]
    model = adapters.Model(lambda x: x[:, 0, 0], "mse")
    assert model.evaluate(windows, X[[0, 20], 0])["loss"] == 0


def test_frames_that_could_be_anything_get_advice(frame):
    halves = [frame(X[:20]), frame(X[20:])]
    with pytest.raises(ValueError, match=r"pd\.concat\(x\) for one table"):
        linear().fit(halves, T)
    with pytest.raises(ValueError, match=r"pd\.concat\(x\) for one table"):
        identity().predict(halves)


def test_a_module_that_takes_no_list_of_frames_gets_advice(frame):
    with pytest.raises(TypeError, match=r"one list of 2 inputs.*pd\.concat"):
        linear().fit([frame(X[:, :2], "ab"), frame(X[:, 2:], "cd")], T)
