"""Hugging Face `datasets` objects and Arrow tables, for real."""

import datasets
import numpy as np
import optax
import pyarrow as pa
import pytest

import adapters
from adapters_tests.tools import assert_close, linear, points

X, _ = points(40)
T = X[:, 0] * 2
IDS = np.random.default_rng(0).integers(0, 5, (40, 6))
FIT = {"batch_size": 8, "shuffle": False, "epochs": 2, "verbose": 0}

SHAPES = {
    "whole": lambda data: data,
    "numpy": lambda data: data.with_format("numpy"),
    "torch": lambda data: data.with_format("torch"),
    "selected": lambda data: data.select(range(39, -1, -1)).select(range(39, -1, -1)),
    "batched": lambda data: data.batch(8),
    "batched numpy": lambda data: data.with_format("numpy").batch(8),
    "iterable": lambda data: data.to_iterable_dataset(),
    "iterable batched": lambda data: data.to_iterable_dataset().batch(8),
    "iterable numpy batched": lambda data: data.to_iterable_dataset().with_format("numpy").batch(8),
}


def table():
    lookup = lambda params, input_ids: params[input_ids]  # noqa: E731
    return adapters.Model(lookup, "crossentropy", optimizer=optax.sgd(1), params=2 * np.eye(5))


KINDS = {
    "vectors": (linear, X, T, {"image": X.tolist(), "label": T, "text": ["a"] * 40}),
    "columns": (linear, X, T, dict(zip("abcd", X.T, strict=True)) | {"label": T}),
    "tokens": (table, IDS, IDS[::-1], {"input_ids": IDS.tolist(), "labels": IDS[::-1].tolist()}),
}


def assert_trains_like_arrays(data, kind):
    make, x, y, _ = KINDS[kind]
    model, expected = make(), make()
    history = model.fit(data, validation_data=data, **FIT)
    assert_close(history.history, expected.fit(x, y, validation_data=(x, y), **FIT).history)
    assert model.step == 10
    assert_close(model.predict(data), expected.predict(x))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_data_set_trains_like_its_arrays(shape, kind):
    assert_trains_like_arrays(SHAPES[shape](datasets.Dataset.from_dict(KINDS[kind][3])), kind)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("make", [pa.table, pa.record_batch])
def test_an_arrow_table_trains_like_its_arrays(make, kind):
    columns = {name: part for name, part in KINDS[kind][3].items() if name != "text"}
    assert_trains_like_arrays(make(columns), kind)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_column_keeps_its_rows(shape):
    data = SHAPES[shape](datasets.Dataset.from_dict(KINDS["tokens"][3]))
    assert_close(table().predict(data["input_ids"]), 2 * np.eye(5)[IDS])


def test_columns_are_inputs_and_labels():
    data = datasets.Dataset.from_dict(KINDS["vectors"][3])
    expected = linear().evaluate(X, T)
    assert linear().evaluate(data["image"], data["label"]) == pytest.approx(expected)
    assert linear().evaluate({"x": data["image"]}, data["label"]) == pytest.approx(expected)


def test_a_shuffling_iterable_hears_of_each_epoch():
    data = datasets.Dataset.from_dict(KINDS["vectors"][3]).to_iterable_dataset().shuffle(seed=0)
    model = linear(optimizer=optax.sgd(0.0))
    losses = model.fit(data, batch_size=20, epochs=2, log_every=1).steps["loss"]
    assert losses[:2] != losses[2:] and sum(losses[:2]) == pytest.approx(sum(losses[2:]))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (datasets.DatasetDict(train=datasets.Dataset.from_dict({"x": [1]})), "splits 'train'"),
        (datasets.Dataset.from_dict({"x": [[1], [1, 2]], "label": [0, 1]}), "different lengths"),
        (datasets.Dataset.from_list([{"x": X.tolist(), "label": T}] * 2), "a row or a batch"),
    ],
)
def test_what_cannot_be_read_is_named(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        linear().fit(data)
