"""Hugging Face `datasets` objects and Arrow tables, for real."""

import functools

import datasets
import numpy as np
import optax
import pyarrow as pa
import pytest
import torch

import adapters
from adapters_tests.released import programs
from adapters_tests.tools import (
    Crash,
    CrashAt,
    assert_close,
    enable_x64,
    identity,
    linear,
    points,
    same_bits,
)

X, _ = points(40)
T = X[:, 0] * 2
IDS = np.random.default_rng(0).integers(0, 5, (40, 6))
FIT = {"batch_size": 8, "shuffle": False, "epochs": 2, "verbose": 0}

SHAPES = {
    "whole": lambda data: data,
    "numpy": lambda data: data.with_format("numpy"),
    "torch": lambda data: data.with_format("torch"),
    "selected": lambda data: data.select(range(39, -1, -1)).select(range(39, -1, -1)),
    "written one by one": lambda data: data.map(dict, writer_batch_size=1),
    "joined": lambda data: datasets.concatenate_datasets([data.select([i]) for i in range(40)]),
    "transformed": lambda data: data.with_transform(dict),
    "iterable": lambda data: data.to_iterable_dataset(),
    "iterable mapped": lambda data: data.to_iterable_dataset().map(dict),
}
BATCHED = {
    "plain": lambda data: data.batch(8),
    "mapped": lambda data: data.batch(8).map(dict),
    "torch": lambda data: data.with_format("torch").batch(8),
    "pandas": lambda data: data.batch(8).with_format("pandas"),
    "transformed": lambda data: data.batch(8).with_transform(dict),
    "iterable": lambda data: data.to_iterable_dataset().batch(8),
    "iterable numpy": lambda data: data.to_iterable_dataset().with_format("numpy").batch(8),
    "made iterable": lambda data: data.batch(8).to_iterable_dataset(),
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
@pytest.mark.parametrize("shape", BATCHED)
def test_batches_are_asked_about_and_a_function_states_them(shape, kind):
    data = BATCHED[shape](datasets.Dataset.from_dict(KINDS[kind][3]))
    with pytest.raises(ValueError, match=r"a row or a batch.*lambda: iter\(data\).*batch_size="):
        KINDS[kind][0]().fit(data)
    assert_trains_like_arrays(lambda: iter(data), kind)


@pytest.mark.parametrize("kind", KINDS)
def test_a_built_model_tells_batches_from_rows(kind):
    make, x, y, columns = KINDS[kind]
    model, data = make(), datasets.Dataset.from_dict(columns)
    model.fit(data, verbose=0)
    assert model.evaluate(data.batch(7)) == pytest.approx(model.evaluate(x, y))
    assert model.evaluate(data.iter(7)) == pytest.approx(model.evaluate(x, y))


def test_the_training_data_tells_how_to_read_the_validation_data():
    held_out = datasets.Dataset.from_dict(KINDS["vectors"][3]).batch(7)
    model = linear()
    history = model.fit(X, T, validation_data=held_out, verbose=0).history
    assert history["val_loss"] == pytest.approx([model.evaluate(X, T)["loss"]])


def test_a_batch_size_states_rows_unless_it_may_be_that_of_the_batches():
    data, model = datasets.Dataset.from_dict(KINDS["vectors"][3]).batch(8), linear()
    with pytest.raises(ValueError, match=r"a row or a batch.*model\.init"):
        model.fit(data, batch_size=8)
    assert linear().predict(data, batch_size=2).shape == (5, 8)
    model.init(X[None])
    assert model.predict(data, batch_size=8).shape == (5, 8)


@pytest.mark.parametrize("kind", KINDS)
def test_rows_from_a_function_are_refused(kind):
    data = datasets.Dataset.from_dict(KINDS[kind][3])
    with pytest.raises(ValueError, match=r"single rows.*Pass the data set itself"):
        KINDS[kind][0]().fit(lambda: iter(data))


def test_a_tokenizers_rows_from_a_function_are_refused():
    data = datasets.Dataset.from_dict({"input_ids": IDS, "attention_mask": IDS > 0})
    model = adapters.Model(lambda input_ids, attention_mask: input_ids * attention_mask)
    with pytest.raises(ValueError, match="input_ids is one text"):
        model.predict(lambda: iter(data))
    assert (model.predict(data) == IDS).all()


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


FINE = 1 + 1e-10 * np.arange(24.0).reshape(4, 3, 2)
PIXELS = np.arange(24, dtype=np.uint8).reshape(4, 3, 2)
VALUES = {
    "float64": (FINE[:, 0, 0], datasets.Value("float64")),
    "nested": (FINE, datasets.List(datasets.List(datasets.Value("float64")))),
    "fixed": (PIXELS[:, 0], datasets.List(datasets.Value("uint8"), length=2)),
    "Array2D": (PIXELS, datasets.Array2D((3, 2), "uint8")),
    "free Array2D": (FINE, datasets.Array2D((None, 2), "float64")),
    "bool": (PIXELS[:, 0] > 9, datasets.List(datasets.Value("bool"))),
    "float16": (np.float16([1, 2, 3, 4]), datasets.Value("float16")),
    "image": (PIXELS, datasets.Image()),
}
WAYS = {
    "whole": lambda data: data,
    "reordered": lambda data: data.select([3, 2, 1, 0]).select([3, 2, 1, 0]),
    "numpy": lambda data: data.with_format("numpy"),
    "column": lambda data: data["x"],
    "iterable": lambda data: data.to_iterable_dataset().with_format("numpy"),
    "iterable column": lambda data: data.to_iterable_dataset()["x"],
    "filtered": lambda data: data.to_iterable_dataset().filter(bool),
    "function": lambda data: lambda: data.with_format("numpy").iter(2),
    "batched": lambda data: lambda: iter(data.batch(2)),
}


@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize("way", WAYS)
def test_values_and_dtypes_follow_the_features(way, kind):
    values, feature = VALUES[kind]
    if kind == "image":
        pytest.importorskip("PIL")
    data = datasets.Dataset.from_dict({"x": list(values)}, datasets.Features(x=feature))
    with enable_x64(True):
        got = identity().predict(WAYS[way](data), batch_size=2)
    np.testing.assert_array_equal(got, values, strict=True)


@pytest.mark.parametrize(("kind", "dtype"), [("numpy", np.float16), ("torch", torch.float16)])
def test_a_dtype_in_the_format_is_kept(kind, dtype):
    data = datasets.Dataset.from_dict({"x": PIXELS[:, 0]}).with_format(kind, dtype=dtype)
    np.testing.assert_array_equal(identity().predict(data), np.float16(PIXELS[:, 0]), strict=True)


@pytest.mark.parametrize("way", ["whole", "iterable", "filtered"])
@pytest.mark.parametrize("cells", [[1, None], [True, None], [[1, 2], None], [[1, 2], [3, None]]])
def test_a_missing_value_becomes_no_number(cells, way):
    with pytest.raises((TypeError, ValueError), match=r"None|different lengths"):
        identity().predict(WAYS[way](datasets.Dataset.from_dict({"x": cells})))


@pytest.mark.parametrize("way", ["whole", "iterable", "filtered"])
def test_a_missing_float_is_nan(way):
    data = WAYS[way](datasets.Dataset.from_dict({"x": [[1.5, None]]}))
    np.testing.assert_array_equal(identity().predict(data), [[1.5, np.nan]])


def test_the_index_of_a_frame_is_left_out():
    data = datasets.Dataset.from_dict({"x": X, "label": T, "__index_level_0__": range(40)})
    assert linear().evaluate(data) == pytest.approx(linear().evaluate(X, T))


ANIMALS = ["cat", "dog", "owl"]


def animals(order, present=ANIMALS):
    """Each row's `x` is the logits of its own class, as `ANIMALS` numbers them."""
    x = [9.0 * np.eye(4)[[*ANIMALS, "elk"].index(name)] for name in present]
    data = datasets.Dataset.from_dict({"x": x, "label": [order.index(name) for name in present]})
    return data.cast_column("label", datasets.ClassLabel(names=order))


def trained_on_animals(**fit):
    model = adapters.Model(
        lambda params, x: params * x, "crossentropy", ["accuracy"], optax.sgd(0.0), params=1.0
    )
    return model, model.fit(animals(ANIMALS), verbose=0, **fit).history


@pytest.mark.parametrize(
    "way",
    [
        lambda data: data,
        lambda data: (data["x"], data["label"]),
        lambda data: data.to_iterable_dataset(),
        lambda data: data.to_iterable_dataset().filter(bool),
        lambda data: lambda: iter(data.batch(2)),
        lambda data: data.with_transform(lambda rows: {"x": rows["x"], "labels": rows["label"]}),
    ],
)
def test_validation_classes_are_matched_by_name(way):
    _, history = trained_on_animals(validation_data=way(animals(["owl", "elk", "cat", "dog"])))
    assert history["val_accuracy"] == [1]


def test_a_saved_model_remembers_its_classes(tmp_path):
    trained_on_animals()[0].save(tmp_path / "m.safetensors")
    model = adapters.Model(
        lambda params, x: params * x, "crossentropy", ["accuracy"], optax.sgd(0.0), params=1.0
    )
    model.load(tmp_path / "m.safetensors")
    assert model.evaluate(animals(ANIMALS[::-1]))["accuracy"] == 1
    assert model.fit(animals(ANIMALS[::-1]), verbose=0).history["accuracy"] == [1]


def test_a_save_of_version_3_remembers_its_classes():
    model = programs.classifier()
    model.load(programs.FIXTURES / "v3-classes.safetensors")
    expected = model.evaluate(programs.X, programs.Y > 0)
    assert model.evaluate(programs.classes(("high", "low"))) == pytest.approx(expected)


def test_a_class_that_the_model_does_not_know_is_refused():
    model, data = trained_on_animals()[0], animals([*ANIMALS, "elk"], ["cat", "elk"])
    with pytest.raises(ValueError, match=r"class 'elk'.*cast_column"):
        model.evaluate(data)
    assert model.evaluate(data.cast_column("label", datasets.Value("int64")))["accuracy"] == 1
    assert model.predict(data).shape == (2, 4)


def noisy(seed=0):
    random = np.random.default_rng(seed)

    def transform(rows):
        return {"x": rows["x"] + random.normal(size=(len(rows["x"]), 4)), "label": rows["label"]}

    return datasets.Dataset.from_dict({"x": X, "label": T}).with_transform(transform)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_random_transform_draws_anew_for_each_epoch():
    losses = linear(optimizer=optax.sgd(0.0)).fit(noisy(), epochs=3, verbose=0).history["loss"]
    assert len(set(np.round(losses, 3))) == 3


@pytest.mark.parametrize(
    "fit",
    [
        {},
        {"drop_remainder": True, "validation_split": 0.25},
        {"steps_per_epoch": 4, "class_weight": "balanced"},
    ],
)
def test_a_transform_keeps_the_options_of_arrays(fit):
    def make():
        return adapters.Model(adapters.nn.Linear(3), "crossentropy", optimizer=optax.sgd(0.1))

    (x, y), fit = points(40), fit | {"batch_size": 7, "epochs": 3, "verbose": 0}
    data = datasets.Dataset.from_dict({"raw": x, "class": y})
    data = data.with_transform(
        lambda rows: {"x": 2 * torch.tensor(rows["raw"]), "t": rows["class"]}
    )
    assert_close(make().fit(data, "t", **fit).history, make().fit(2 * x, y, **fit).history)


def test_the_members_of_an_ensemble_each_get_their_own_transformed_batches():
    data = datasets.Dataset.from_dict({"x": X, "label": T}).with_transform(dict)
    ensemble = adapters.Ensemble(lambda seed: linear(seed=seed), seed=[0, 1])
    ensemble.fit(data, batch_size=16, epochs=2, verbose=0)
    alone = linear(seed=1)
    alone.fit(X, T, batch_size=16, epochs=2, verbose=0)
    assert_close(ensemble[1].params, alone.params)


def test_a_transform_may_pad_each_batch_to_its_own_length():
    def pad(rows):
        longest = max(map(len, rows["ids"]))
        ids = [row + [0] * (longest - len(row)) for row in rows["ids"]]
        return {"input_ids": ids, "labels": ids}

    data = datasets.Dataset.from_dict({"ids": [[1] * (1 + i // 4) for i in range(12)]})
    fit = {"batch_size": 4, "shuffle": False, "validation_split": 0.3, "verbose": 0}
    model = table()
    model.fit(data.with_transform(pad), **fit)
    assert model.step == 2


def test_columns_share_one_draw_of_their_transform():
    def transform(rows):
        x = np.random.default_rng().normal(size=(len(rows["x"]), 4))
        return {"x": x, "label": x.sum(1)}

    data = datasets.Dataset.from_dict({"x": X, "label": T}).with_transform(transform)
    assert linear().evaluate(data["x"], data["label"])["loss"] == pytest.approx(0, abs=1e-10)


def test_another_fold_under_a_transform_is_refused(tmp_path):
    data = datasets.Dataset.from_dict({"x": X, "label": T}).with_transform(dict)
    linear().fit(data.select(range(20)), checkpoint_dir=tmp_path, **FIT)
    with pytest.raises(ValueError, match="differs in the data set's rows"):
        linear().fit(data.select(range(20, 40)), checkpoint_dir=tmp_path, **FIT)


def resumed_and_unbroken(data, folder, crash=(1, 3), **fit):
    fit = {"epochs": 3, "batch_size": 8} | fit
    saving = {"checkpoint_dir": folder, "checkpoint_every": 1}
    with pytest.raises(Crash):
        linear().fit(data(), callbacks=[CrashAt(*crash)], **saving, **fit)
    resumed, unbroken = linear(), linear()
    resumed.fit(data(), **saving, **fit)
    unbroken.fit(data(), **fit)
    return resumed.params, unbroken.params


@pytest.mark.parametrize("fit", [{}, {"steps_per_epoch": 4}])
def test_a_seeded_transform_resumes_exactly(fit, tmp_path):
    assert same_bits(*resumed_and_unbroken(noisy, tmp_path, **fit))


def shards():
    return datasets.Dataset.from_dict({"x": X, "label": T}).to_iterable_dataset(num_shards=4)


def mostly_in_order():
    parts = [shards(), shards().shuffle(seed=0, buffer_size=8)]
    return datasets.interleave_datasets(parts, [0.9, 0.1], seed=0)


@pytest.mark.parametrize("crash", [(1, 3), (2, 0)])
@pytest.mark.parametrize(
    ("data", "said"),
    [
        (shards, "own state_dict"),
        (lambda: shards().map(dict), "own state_dict"),
        (lambda: shards().map(dict, batched=True, batch_size=7), "own state_dict"),
        (lambda: functools.partial(iter, shards().batch(8)), "own state_dict"),
        (lambda: shards().shuffle(seed=0, buffer_size=8), "skipped ahead"),
        (mostly_in_order, "skipped ahead"),
    ],
)
def test_an_iterable_resumes_exactly(data, said, crash, tmp_path, capsys):
    assert same_bits(*resumed_and_unbroken(data, tmp_path, crash))
    assert said in capsys.readouterr().out


def test_a_resumed_iterable_does_not_map_its_earlier_rows_again(tmp_path):
    mapped = []
    data = shards().map(lambda row: mapped.append(1) or row)
    linear().fit(data, batch_size=2, max_steps=55, checkpoint_dir=tmp_path, verbose=0)
    mapped.clear()
    linear().fit(data, batch_size=2, max_steps=56, checkpoint_dir=tmp_path, verbose=0)
    assert len(mapped) < 10


def test_a_state_that_the_user_has_loaded_is_kept():
    data, other = shards(), shards()
    next(other_batches := other.iter(8)), next(other_batches)
    data.load_state_dict(other.state_dict())
    assert_close(linear().predict(data, batch_size=8), X[16:].sum(1))


@pytest.mark.parametrize("way", [lambda data: data, lambda data: lambda: data.iter(8)])
def test_a_shuffled_iterable_gives_the_orders_of_a_hand_written_loop(way):
    data, model, expected = shards().shuffle(seed=0, buffer_size=16), linear(), linear()
    model.fit(way(data), batch_size=8, epochs=3, verbose=0)
    for epoch in range(3):
        data.set_epoch(epoch)
        expected.fit([(np.float32(b["x"]), np.float32(b["label"])) for b in data.iter(8)])
    assert same_bits(model.params, expected.params)


@pytest.mark.parametrize("form", ["to_iterable_dataset", "flatten"])
def test_predict_batches_keeps_every_column(form):
    names = [f"row {n}" for n in range(40)]
    data = datasets.Dataset.from_dict({"x": X, "name": names, "id": 2**40 + np.arange(40)})
    pairs = linear().predict_batches(getattr(data, form)(), batch_size=16)
    given, outputs = zip(*pairs, strict=True)
    assert list(given) == [data[start : start + 16] for start in (0, 16, 32)]
    assert_close(np.concatenate(outputs), X.sum(1))


def test_a_nan_from_a_transform_has_its_row_in_the_data_set():
    def spoiled(rows):
        x = np.where(np.array(rows["id"])[:, None] == 27, np.nan, rows["x"])
        return {"x": np.float32(x), "labels": np.float32(rows["id"])}

    data = datasets.Dataset.from_dict({"x": X, "id": np.arange(40)}).with_transform(spoiled)
    with pytest.raises(adapters.NonFiniteError) as caught:
        linear().fit(data, batch_size=8, verbose=0)
    assert caught.value.rows == [27]
