"""Examples of different lengths give what they give one at a time, in any form."""

import contextlib
import gc
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters.callbacks import LambdaCallback
from adapters_tests.text.sequences import (
    CLASSES,
    classify,
    in_parts,
    lengths_line,
    model_of,
    noisy_run,
    one_at_a_time,
    start,
    tag,
    texts,
)
from adapters_tests.tools import assert_close, compiled_programs, same_bits, start_child

QUIET = {"batch_size": 8, "shuffle": False, "verbose": 0}
either_way = pytest.mark.parametrize("way", [contextlib.nullcontext, in_parts])


@pytest.mark.essential
@either_way
def test_training_equals_a_loop_over_one_example_at_a_time(family, way):
    x, y = texts(16, lengths=(5, 40))
    model = adapters.Model(family.tagger(CLASSES), "crossentropy", optimizer=optax.sgd(0.5), pad=0)
    model.init(x)
    adapter, states, key = adapters.adapt(family.tagger(CLASSES)), model.states, jax.random.key(0)

    def forward(params, tokens):
        return adapter.apply(params, states, True, key)(tokens).preds

    params, losses = one_at_a_time(forward, model.params, x, y, 8, epochs=2)
    with way():
        history = model.fit(x, y, epochs=2, **QUIET)
        assert ("parts of" in lengths_line(model, x[:8], y[:8])) == (way is in_parts)
    assert history.history["loss"] == pytest.approx(losses, rel=1e-5)
    assert_close(model.params, params)


def test_predict_gives_each_example_its_own_outputs(family):
    x, _ = texts(lengths=(5, 20))
    model = adapters.Model(family.tagger(CLASSES), pad=0)
    outputs = model.predict(x, batch_size=11)
    assert isinstance(outputs, list)
    assert_close(outputs, [model.predict(np.array([text]))[0] for text in x])


def as_dicts(x, y):
    return [{"tokens": a, "labels": b, "text": "unread"} for a, b in zip(x, y, strict=True)]


def as_frame(x, y, library):
    return pytest.importorskip(library).DataFrame({"tokens": x, "labels": y})


def cut(*parts):
    return [tuple(part[i : i + 8] for part in parts) for i in range(0, len(parts[0]), 8)]


FORMS = {
    "arrays in lists": lambda x, y: ([*map(np.array, x)], [*map(np.uint8, y)]),
    "a dict": lambda x, y: ({"tokens": x, "labels": y},),
    "a dict of arrays in lists": lambda x, y: ({"tokens": [*map(np.array, x)], "t": y}, "t"),
    "dicts": lambda x, y: (as_dicts(x, y),),
    "pairs": lambda x, y: ([*zip(x, y, strict=True)],),
    "pandas": lambda x, y: (as_frame(x, y, "pandas"),),
    "polars": lambda x, y: (as_frame(x, y, "polars"),),
    "a series": lambda x, y: (*(as_frame(x, y, "pandas")[k] for k in ("tokens", "labels")),),
    "a list of batches": lambda x, y: (cut(x, y),),
    "a stream of batches": lambda x, y: (lambda: iter(cut([*map(np.array, x)], y)),),
    "a stream of lists of dicts": lambda x, y: (iter(one for [one] in cut(as_dicts(x, y))),),
    "a stream of dicts": lambda x, y: (iter(as_dicts(x, y)),),
    "a stream of pairs": lambda x, y: (
        lambda: zip(map(np.array, x), map(np.array, y), strict=True),
    ),
}


@pytest.fixture(scope="module")
def expected():
    return one_at_a_time(tag, start(), *texts(), 8)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_data_trains_alike(form, expected):
    model = model_of()
    history = model.fit(*FORMS[form](*texts()), **QUIET)
    assert history.history["loss"] == pytest.approx(expected[1], rel=1e-5)
    assert_close(model.params, expected[0])


@either_way
@pytest.mark.parametrize("accumulate_steps", [1, 2])
def test_weights_and_accumulation(way, accumulate_steps):
    (x, y), weights = texts(23), np.random.default_rng(0).uniform(0.1, 3, 23)
    params, losses = one_at_a_time(tag, start(), x, y, 8 * accumulate_steps, weights)
    model = model_of(accumulate_steps=accumulate_steps)
    with way():
        history = model.fit(x, y, sample_weight=weights, **QUIET)
    assert history.history["loss"] == pytest.approx(losses, rel=1e-5)
    assert_close(model.params, params)


def test_weights_for_each_token_and_class_weights_agree():
    (x, y), by_class = texts(), {0: 3.0, 2: 0.5}
    weights = [[by_class.get(label, 1.0) for label in labels] for labels in y]
    first, second = model_of(), model_of()
    first.fit(x, y, sample_weight=weights, **QUIET)
    second.fit(x, y, class_weight=by_class, **QUIET)
    assert_close(first.params, second.params)
    assert not same_bits(first.params, start())


def test_balanced_class_weights_count_no_padding():
    x, y = texts()
    counts = np.bincount(np.concatenate(y))
    first, second = model_of(), model_of()
    first.fit(x, y, class_weight="balanced", **QUIET)
    second.fit(x, y, class_weight=dict(enumerate(counts.sum() / CLASSES / counts)), **QUIET)
    assert_close(first.params, second.params)


@either_way
def test_a_label_for_each_example(way):
    x, _ = texts()
    y, model = np.array([text[0] % CLASSES for text in x]), model_of(classify)
    with way():
        model.fit(x, y, **QUIET)
    assert_close(model.params, one_at_a_time(classify, start(), x, y, 8)[0])
    alone = [classify(model.params, np.array([text]))[0] for text in x]
    assert_close(model.predict(x, batch_size=4), np.stack(alone))


def test_evaluate_and_validation_score_no_padding():
    x, y = texts(40)
    logits = np.concatenate([tag(start(), np.array([text]))[0] for text in x[30:]])
    labels = np.concatenate(y[30:])
    loss = float(optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean())
    scores = {"loss": loss, "accuracy": np.mean(logits.argmax(-1) == labels)}
    model = model_of(metrics=["accuracy"], optimizer=optax.sgd(0.0))
    assert model.evaluate(x[30:], y[30:], batch_size=4, verbose=0) == pytest.approx(scores)
    assert model.test_on_batch(x[30:], y[30:]) == pytest.approx(scores)
    logs = model.fit(x, y, validation_split=0.25, batch_size=8, verbose=0).history
    assert {key: logs[f"val_{key}"][0] for key in scores} == pytest.approx(scores)


def test_shuffling_gives_the_batches_that_arrays_get():
    x, y = texts()
    padded = [
        np.array([row + [fill] * (40 - len(row)) for row in part])
        for part, fill in ((x, 0), (y, -1))
    ]
    ragged, plain = (
        model_of(),
        model_of(loss=adapters.losses.Crossentropy(ignore_label=-1), pad=None),
    )
    ragged.fit(x, y, batch_size=8, epochs=2, verbose=0)
    plain.fit(*padded, batch_size=8, epochs=2, verbose=0)
    assert_close(ragged.params, plain.params)


def translate(params, source, target):
    return tag(params, target) + classify(params, source)[:, None]


@either_way
def test_two_lengths_in_one_example(way):
    (source, _), (target, y) = texts(40, seed=1), texts(40, seed=2)
    pairs = [*zip(source, target, strict=True)]
    params, _ = one_at_a_time(lambda p, x: translate(p, *x), start(), pairs, y, 8)
    model = model_of(translate)
    with way():
        model.fit({"source": source, "target": target}, y, **QUIET)
    assert_close(model.params, params)
    assert [len(one) for one in model.predict((source, target))] == list(map(len, target))


def test_two_lengths_that_happen_to_agree_in_one_batch():
    source, target = [[1] * n for n in (60, 50, 40, 30, 9)], [[2] * n for n in (3, 4, 5, 6, 9)]
    outputs = model_of(translate).predict((source, target), batch_size=1)
    assert [len(one) for one in outputs] == [3, 4, 5, 6, 9]


def test_frames_of_sound_with_an_output_for_every_third():
    def listen(params, frames, mask):
        windows = jax.lax.reduce_window(frames, 0.0, jax.lax.add, (1, 4, 1), (1, 3, 1), "VALID")
        mean = (frames * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)
        return {"windows": windows @ params["head"], "twice": frames.repeat(2, 1), "mean": mean}

    random = np.random.default_rng(0)
    frames = [random.normal(size=(n, 8)).astype("float32") for n in range(4, 30)]
    data = {"frames": frames, "mask": [np.ones(len(one)) for one in frames]}
    outputs = model_of(listen, pad=-1.0).predict(data, batch_size=4)
    alone = [listen(start(), one[None], np.ones((1, len(one)))) for one in frames]
    for name in ("windows", "twice", "mean"):
        assert_close(list(outputs[name]), [one[name][0] for one in alone])


def test_the_compilations_are_bounded():
    x, y = texts(400, lengths=range(2, 300))
    model = model_of()
    with compiled_programs() as names:
        model.fit(x, y, batch_size=2, epochs=2, verbose=0)
    assert 1 < names.count("jit(train)") <= 4
    for served in (model, model_of()):
        with compiled_programs() as names:
            for text in x[:60]:
                assert served.predict([text])[0].shape == (len(text), CLASSES)
        assert 1 < names.count("jit(predict)") <= 11


def collated(x, y):
    for texts_, labels in cut(x, y):
        longest = max(map(len, texts_))
        tokens, labels = (
            np.array([r + [0] * (longest - len(r)) for r in p]) for p in (texts_, labels)
        )
        yield {"input_ids": tokens, "attention_mask": tokens > 0, "labels": labels}


@pytest.mark.parametrize("reads_padding", [False, True])
def test_batches_that_come_padded_to_their_longest_keep_their_result(reads_padding):
    def f(params, input_ids, attention_mask):
        return tag(params, input_ids) / (input_ids.shape[1] if reads_padding else 1)

    batches = list(collated(*texts(96, lengths=range(20, 48))))
    model, by_hand = model_of(f, pad=None), model_of(f, pad=None)
    with compiled_programs() as names:
        model.fit(lambda: iter(batches), verbose=0)
    for batch in batches:
        by_hand.train_on_batch(batch)
    assert (names.count("jit(train)") <= 3) != reads_padding
    assert_close(model.params, by_hand.params)


def test_a_run_on_such_batches_resumes(tmp_path):
    def f(params, input_ids, attention_mask):
        return tag(params, input_ids)

    batches, models = list(collated(*texts(48, lengths=range(20, 48)))), []
    for steps, folder in ((4, tmp_path), (9, tmp_path), (9, None)):
        models.append(model_of(f, pad=None, accumulate_steps=2))
        models[-1].fit(batches, max_steps=steps, checkpoint_dir=folder, verbose=0)
    assert same_bits(models[1].params, models[2].params)


@pytest.mark.parametrize("lookup", [lambda t, n: t[:n], lambda t, n: jnp.take(t, jnp.arange(n), 0)])
def test_no_batch_is_padded_past_a_table_of_positions(lookup):
    def f(params, tokens):
        return tag(params, tokens) + lookup(params["table"][:42, :CLASSES], tokens.shape[1])

    (x, y), model = texts(), model_of(f)
    model.fit(x, y, **QUIET)
    assert_close(model.params, one_at_a_time(f, start(), x, y, 8)[0])


@pytest.mark.parametrize("limit", [None, 45])
def test_an_export_takes_any_length_also_after_loading(tmp_path, limit):
    def f(params, source, target):
        positions = params["table"][: limit or 1, :CLASSES][: target.shape[1]]
        return translate(params, source, target) + positions

    (source, _), (target, y) = texts(seed=1), texts(seed=2)
    model, loaded = model_of(f), model_of(f)
    model.fit((source, target), y, **QUIET)
    model.save(tmp_path / "model.safetensors")
    loaded.load(tmp_path / "model.safetensors")
    loaded.export(tmp_path / "model.jax")
    served = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))
    for lengths in ((1, 45), (77, 2)):
        given = [np.ones((3, n), np.int32) for n in lengths]
        assert_close(served.call(*given), f(model.params, *given))


def test_an_ensemble_equals_its_members_alone():
    x, y = texts()
    ensemble, alone = (
        adapters.Ensemble(lambda seed: model_of(seed=seed), seed=[0, 1]),
        model_of(seed=1),
    )
    with in_parts():
        for one in (ensemble, alone):
            one.fit(x, y, batch_size=8, verbose=0)
    assert_close(ensemble[1].params, alone.params)
    assert_close([one[1] for one in ensemble.predict(x)], alone.predict(x))


def test_an_eager_model_pads_too(expected):
    model = model_of(run_eagerly=True)
    model.fit(*texts(), **QUIET)
    assert_close(model.params, expected[0])


@pytest.mark.bits
@pytest.mark.parametrize("form", ["lists", "stream"])
def test_a_killed_run_resumes_to_the_same_bits(tmp_path, form):
    with start_child("adapters_tests.text.sequences", form, tmp_path) as child:
        assert child.wait(timeout=300) == -signal.SIGKILL, child.stdout.read()
    begun = []
    watch = LambdaCallback(on_epoch_begin=lambda epoch, logs: begun.append(epoch))
    resumed, unbroken = noisy_run(form, tmp_path, watch), noisy_run(form)
    assert begun == [1, 2]
    assert same_bits(resumed.params, unbroken.params)
    assert resumed.history.history == unbroken.history.history


def test_a_model_that_has_padded_frees_its_weights_at_once():
    def count():
        return sum(array.shape == (50, 8) for array in jax.live_arrays())

    gc.collect()
    before, model = count(), model_of(params=jax.device_get(start()))
    with in_parts():
        model.fit(*texts(44), validation_split=0.2, **QUIET)
    assert count() > before
    del model
    assert count() == before


def test_labels_that_a_callback_changes_count_from_the_next_epoch():
    x, y = texts()
    zeros, model = [[0] * len(labels) for labels in y], model_of()
    params, _ = one_at_a_time(tag, one_at_a_time(tag, start(), x, y, 8)[0], x, zeros, 8)
    relabel = LambdaCallback(on_epoch_end=lambda *_: y.__setitem__(slice(None), zeros))
    model.fit(x, y, epochs=2, callbacks=[relabel], **QUIET)
    assert_close(model.params, params)
