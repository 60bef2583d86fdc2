"""Dicts and frames that hold their own labels, rows that are no batches, and epochs."""

import jax
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest

import adapters
from adapters.callbacks import LambdaCallback
from adapters_tests.tools import assert_close, batches, identity, linear, points

X, Y = points(32)
T, W = X[:, 0] * 2, np.abs(X[:, 1])
COLUMNS = dict(zip("abcd", X.T, strict=True)) | {"target": T, "w": W}
FIT = {"batch_size": 16, "shuffle": False, "verbose": 0}


def dicts(**parts):
    return [dict(zip(parts, batch, strict=True)) for batch in batches(*parts.values())]


@pytest.mark.parametrize(
    "data",
    [
        {"x": X, "target": T, "w": W},
        {"image": X, "target": T, "w": W},
        dicts(w=W, target=T, x=X),
        pd.DataFrame(COLUMNS),
        pl.DataFrame(COLUMNS),
        pd.DataFrame(X).assign(target=T, w=W),
        pd.DataFrame({"x": list(X), "target": T, "w": W}),
        pl.DataFrame({"image": X.tolist(), "target": T, "w": W}),
    ],
)
def test_named_parts_train_validate_and_predict_like_arrays(data, tmp_path):
    model, expected, loaded = linear(), linear(), linear()
    history = model.fit(data, "target", sample_weight="w", validation_data=data, **FIT)
    wanted = expected.fit(X, T, sample_weight=W, validation_data=(X, T, W), **FIT)
    assert_close(history.history, wanted.history)
    model.save(tmp_path / "model")
    loaded.load(tmp_path / "model")
    assert_close(loaded.predict(data, batch_size=16), X @ expected.params["w"])


@pytest.mark.parametrize("key", ["label", "labels"])
def test_labels_are_found_where_a_loss_needs_them(key):
    expected = linear().test_on_batch(X, T)
    assert linear().evaluate(dicts(x=X, **{key: T}), verbose=0) == pytest.approx(expected)
    assert linear().test_on_batch({"x": X, key: T}) == expected
    assert_close(linear().predict({"x": X, key: T}), X.sum(1))
    whole = adapters.Model(lambda batch: batch["a"] - batch[key], lambda y_pred: y_pred)
    assert whole.evaluate({"a": T, key: T - 1}, verbose=0)["loss"] == pytest.approx(1)


def test_a_named_part_leaves_x_unless_the_module_names_it():
    data = {"a": T, "mask": W}
    masked = adapters.Model(lambda a, mask: a * mask, lambda y_pred: y_pred)
    loss = masked.evaluate(data, sample_weight="mask", verbose=0)["loss"]
    assert loss == pytest.approx(np.average(T * W, weights=W), rel=1e-5)
    summed = adapters.Model(lambda parts: sum(parts.values()), "mae")
    assert summed.evaluate(data | {"b": W, "t": T + 2 * W}, "t", verbose=0)["loss"] < 1e-6


@pytest.mark.parametrize("wrap", [dict, pd.DataFrame])
def test_a_list_names_several(wrap):
    data = wrap({"x": T, "up": T + 1, "down": T - 2})
    both = lambda x: {"up": x.ravel(), "down": x.ravel()}  # noqa: E731
    logs = adapters.Model(both, {"up": "mae", "down": "mae"}).evaluate(data, ["up", "down"])
    assert logs == pytest.approx({"loss": 3, "up_loss": 1, "down_loss": 2})


def test_validation_data_may_bring_its_own_labels_or_name_its_sets():
    sets = {"dict": {"x": X, "t": T}, "pair": (X, T), "named": ({"x": X, "u": T}, "u")}
    logs = linear().fit({"x": X, "t": T}, "t", validation_data=sets, verbose=0).history
    assert logs["val_dict_loss"] == logs["val_pair_loss"] == logs["val_named_loss"]
    two = adapters.Model(lambda params, a, b: a * params + b, lambda y_pred: y_pred, params=0.0)
    two.optimizer = optax.sgd(0.1)
    assert "val_loss" in two.fit((T, T), validation_data={"a": T, "b": T}, verbose=0).history


@pytest.mark.parametrize(
    ("data", "names", "message"),
    [
        ({"x": X, "labels": T}, {"y": "lables"}, r"'lables'.*Did you mean 'labels'"),
        (pd.DataFrame(COLUMNS), {"y": "target", "sample_weight": "v"}, r"'v'.*It has: 'a'"),
        (X, {"y": "target"}, "names a key of a dict.*ndarray"),
        ([(X, T)], {"y": "target"}, "names a key of a dict"),
        ({"labels": T}, {}, "x is empty"),
        ({"x": X, "t": T}, {"y": "t", "validation_data": {"x": X}}, "validation data has no such"),
    ],
)
def test_a_missing_key_is_named(data, names, message):
    model = linear()
    with pytest.raises(ValueError, match=message):
        model.fit(data, **names)
    assert model.step == 0


def test_a_key_that_goes_missing_later_loses_nothing(tmp_path):
    model, sound = linear(), dicts(x=X, t=T)
    with pytest.raises(ValueError, match="y names 't'"):
        model.fit([*sound, {"x": X}], "t", checkpoint_dir=tmp_path, verbose=0)
    resumed = linear()
    resumed.load(max(tmp_path.glob("checkpoint-*")))
    assert model.step == resumed.step == 2


@pytest.mark.parametrize(
    "rows",
    [
        list(zip(X, T, strict=True)),
        list(zip(X, Y.tolist(), strict=True)),
        list(zip(X, np.eye(3, dtype="f4")[Y], strict=True)),
        [{"x": x, "label": t} for x, t in zip(X, T, strict=True)],
        lambda: zip(X.reshape(32, 2, 2), T[:, None], strict=True),
    ],
)
def test_rows_are_not_taken_for_batches(rows):
    with pytest.raises(ValueError, match="single rows"):
        linear().fit(rows)


def test_rows_of_tokens_are_refused_by_the_batch_size_or_by_the_model():
    model = adapters.Model(lambda params, x: params[x], "mse", None, optax.sgd(0.1), params=T)
    rows = [(Y[:5], T[:5])] * 3
    with pytest.raises(ValueError, match="leave out batch_size=2"):
        model.fit(rows, batch_size=2, verbose=0)
    model = adapters.Model(lambda params, x: params[x], "mse", None, optax.sgd(0.1), params=T)
    model.init(Y[None])
    with pytest.raises(ValueError, match="single rows"):
        model.fit(rows)


@pytest.mark.filterwarnings("error")
def test_a_tokenizers_rows_are_refused_even_if_a_function_gives_them():
    def embed(params, input_ids):
        return params[input_ids]

    model = adapters.Model(embed, "mse", None, optax.sgd(0.1), params=T)
    rows = [{"input_ids": Y[:5].tolist(), "labels": T[:5]}] * 3
    for stream in (rows, lambda: iter(rows)):
        with pytest.raises(ValueError, match="1-D input_ids is one text"):
            model.fit(stream, verbose=0)
    model.fit([{"input_ids": Y[None], "labels": T[None]}], verbose=0)
    assert model.step == 1


class Loader:
    """Its one batch holds the epoch that it has heard of."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield np.full((1, 4), self.epoch, "f4")


def heard(model, loader, **fit):
    return model.fit(loader, verbose=0, **fit).history["loss"]


def test_a_loader_hears_of_each_pass(tmp_path):
    def make():
        return linear(lambda x, y_pred: x[:, 0] + 0 * y_pred)

    model, loader = make(), Loader()
    assert heard(model, loader, epochs=2) + heard(model, loader, max_steps=4) == [0, 1, 2, 3]
    assert heard(make(), loader, initial_epoch=5, epochs=7) == [5, 6]
    heard(make(), loader, epochs=2, checkpoint_dir=tmp_path)
    assert heard(make(), loader, epochs=4, checkpoint_dir=tmp_path) == [0, 1, 2, 3]
    loader.set_epoch(20)
    assert heard(model, loader, epochs=2) == [20, 21]
    own = LambdaCallback(on_epoch_end=lambda epoch, _: loader.set_epoch(50 + epoch))
    assert heard(make(), loader, epochs=3, callbacks=[own]) == [0, 50, 51]


def test_an_export_takes_the_inputs_alone(tmp_path):
    model = identity("mae")
    model.evaluate({"image": T, "labels": T}, verbose=0)
    model.export(tmp_path / "f")
    assert_close(jax.export.deserialize((tmp_path / "f").read_bytes()).call({"image": W}), W)
