from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse

import adapters
from adapters_tests.tools import assert_close, identity, linear, points, same_bits

X, _ = points(40)
T = X[:, 0] * 2
COLUMNS = dict(zip("abcd", X.T, strict=True))
FRAMES = pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])


def trained(x, y):
    model = linear()
    model.fit(x, y, batch_size=16, epochs=2, verbose=0)
    return model.params


def test_every_container_trains_alike(tmp_path):
    np.save(tmp_path / "x.npy", X)
    expected = trained(X, T)
    for x, y in [
        (X.tolist(), T.tolist()),
        (list(X), list(T)),
        (X.astype(">f8"), pd.Series(T)),
        (np.asfortranarray(X), pl.Series(T)),
        (np.load(tmp_path / "x.npy", mmap_mode="r"), T),
        (pd.DataFrame(COLUMNS), pd.DataFrame({"t": T})),
        ({"x": X}, T),
    ]:
        assert_close(trained(x, y), expected, 1e-6)


@FRAMES
@pytest.mark.parametrize("load", ["load", "load_weights"])
def test_columns_are_bound_by_name_even_after_a_load(frame, load, tmp_path):
    model, loaded = linear(), linear()
    model.fit(frame(COLUMNS), T, verbose=0)
    model.save(tmp_path / "f")
    getattr(loaded, load)(tmp_path / "f")
    shuffled = frame({"note": ["text"] * 40} | {name: COLUMNS[name] for name in "dbac"})
    assert same_bits(loaded.predict(shuffled), model.predict(X))
    with pytest.raises(ValueError, match="lacks the column 'c'"):
        loaded.predict(frame({name: COLUMNS[name] for name in "abd"}))


@FRAMES
def test_columns_fill_the_inputs_and_outputs_that_share_their_names(frame):
    model = adapters.Model(lambda a, b: {"c": a - b}, {"c": "mae"})
    logs = model.evaluate(frame({"b": X[:, 1], "a": X[:, 0]}), frame({"c": T}), verbose=0)
    assert logs["loss"] == pytest.approx(np.abs(X[:, 0] - X[:, 1] - T).mean())


@FRAMES
def test_a_text_column_is_named_and_not_remembered(frame):
    model = identity()
    with pytest.raises(TypeError, match=r"column 'city' of x holds text.*'Oslo'"):
        model.predict(frame({"a": [1.0], "city": ["Oslo"]}))
    assert model.predict(frame({"a": [1.0]})).tolist() == [[1.0]]


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.array([1, 2**31]), "2147483648, which would overflow int32"),
        (np.array([1e40]), r"1e\+40, which would overflow float32"),
        (iter([np.array([1]), np.array([-(2**40)])]), "overflow int32"),
        (["a", "b"], "text or objects"),
        ([1.0, None], "text or objects"),
        ([None, 1.0], "text or objects"),
        ([[None, None], [1.0, 2.0]], "text or objects"),
        ([Decimal(1), None], "None in row 1"),
        ([[1], [1, 2]], "different lengths"),
        (np.float32(1), "single value"),
        (scipy.sparse.eye(3).tocsr(), "sparse"),
        (np.ma.masked_equal([1, 2], 2), "masked"),
        ([X, X], "rows, inputs or batches"),
    ],
)
def test_data_that_would_be_misread_is_refused(x, message):
    with pytest.raises((ValueError, TypeError), match=message):
        identity().predict(x)


def test_the_quick_path_of_predict_checks_overflow_too():
    model = identity()
    assert model.predict(np.array([1])) == [1]
    with pytest.raises(ValueError, match="overflow"):
        model.predict(np.array([2**40]))


@FRAMES
def test_decimals_are_numbers(frame):
    prices = frame({"price": [Decimal("1.25"), Decimal("2.50")], "count": [1, 2]})
    assert identity().predict(prices).tolist() == [[1.25, 1], [2.5, 2]]
    assert identity().predict(prices["price"]).tolist() == [1.25, 2.5]


@pytest.mark.parametrize("caches", [[None, None], [[None, None], [None]], [None, X]])
def test_a_list_with_none_is_passed_on(caches, tmp_path):
    def module(params, x, given):
        assert jax.tree.structure(given) == jax.tree.structure(caches)
        return x @ params

    model, loaded = (
        adapters.Model(module, "mse", optimizer="sgd", params=np.ones(4, "f4")) for _ in range(2)
    )
    x = X, caches
    model.fit(x, T, batch_size=20, verbose=0)
    model.fit([(x, T)] * 2, verbose=0)
    model.train_on_batch(x, T)
    model.save(tmp_path / "f")
    loaded.load(tmp_path / "f")
    for got in (loaded.predict(x), loaded.predict_on_batch(x), loaded.predict(iter([(x,)]))):
        assert_close(got, X @ np.asarray(model.params))


def test_a_list_of_inputs_is_passed_by_position():
    assert_close(adapters.Model(lambda a, b: a - b).predict([X, 2 * X]), -X)


def test_a_list_of_rows_takes_labels_in_a_dict_of_lists():
    model = adapters.Model(lambda x: {"a": x[:, 0] * 2}, {"a": "mae"})
    assert model.evaluate(list(X), {"a": (T + 1).tolist()}, verbose=0)["loss"] == pytest.approx(1)


def shuffled_orders(rows, epochs):
    """The rows of each epoch, in the order in which the module gets them."""

    def record(x, params, states):
        return adapters.OutputStates(params * x, params, jnp.concatenate([states, x])[-rows:])

    weights = {"params": np.float32(0), "states": np.zeros(rows, "int32")}
    model = adapters.Model(record, lambda y_pred: 0 * y_pred, optimizer="sgd", **weights)
    for _ in range(epochs):
        model.fit(np.arange(rows), batch_size=9999, verbose=0)
        yield np.array(model.states)


@pytest.mark.parametrize("rows", [1, 1000, 2**16 + 1, 300_000])
def test_a_shuffle_uses_each_row_once_and_mixes_well(rows):
    first, second = shuffled_orders(rows, 2)
    np.testing.assert_array_equal(np.sort(first), np.arange(rows))
    for other in (np.arange(rows), np.roll(first, 1), second) if rows > 1 else ():
        assert abs(np.corrcoef(first, other)[0, 1]) < 4 / np.sqrt(rows)


@pytest.mark.parametrize(
    ("rows", "start"), [(1000, [459, 206, 222, 162]), (300_000, [226150, 169054, 271371, 94612])]
)
def test_a_shuffle_is_the_one_that_saved_runs_go_on_in(rows, start):
    assert next(shuffled_orders(rows, 1))[:4].tolist() == start


def test_steps_per_epoch_reads_on_and_drop_remainder_drops():
    x = np.arange(10, dtype="f4")[:, None] * np.ones(4, "f4")
    options = {"batch_size": 4, "shuffle": False, "verbose": 0}
    model = linear(lambda x, y_pred: x[:, 0] + 0 * y_pred)
    assert model.fit(x, epochs=3, steps_per_epoch=2, **options).history["loss"] == pytest.approx(
        [3.5, (8 + 9 + 0 + 1 + 2 + 3) / 6, 6.5]
    )
    assert model.fit(x, drop_remainder=True, **options).history["loss"] == [3.5]
    assert model.evaluate(x, batch_size=4, steps=9, verbose=0) == {"loss": 4.5}
