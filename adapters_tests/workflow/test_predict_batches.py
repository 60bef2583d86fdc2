"""`predict_batches`, and the noise of `predict_on_batch`."""

import gc
import itertools
import weakref

import jax
import numpy as np
import pytest

import adapters
from adapters_tests.text.sequences import model_of, texts
from adapters_tests.tools import assert_close, batches, linear, points

X, _ = points(21)
NAMES, NUMBERS = [f"row {n}" for n in range(21)], 2**40 + np.arange(21)
COLUMNS = {"x": X, "name": NAMES, "number": NUMBERS}


def in_batches(columns):
    return [{key: part[i : i + 8] for key, part in columns.items()} for i in range(0, 21, 8)]


def test_each_batch_comes_with_its_outputs(family):
    model = adapters.Model(family.classifier(0.5))
    given, outputs = zip(*model.predict_batches(X, batch_size=7), strict=True)
    assert_close(given, np.split(X, 3))
    assert_close(np.concatenate(outputs), model.predict(X, batch_size=7))


@pytest.mark.parametrize("form", [dict, in_batches, lambda c: iter(in_batches(c))])
def test_ids_of_text_and_of_numbers_come_back_untouched(form):
    given, outputs = zip(*linear().predict_batches(form(COLUMNS), batch_size=8), strict=True)
    assert [name for batch in given for name in batch["name"]] == NAMES
    np.testing.assert_array_equal(np.concatenate([batch["number"] for batch in given]), NUMBERS)
    assert_close(np.concatenate(outputs), X.sum(1))


def test_a_frame_keeps_its_other_columns_and_its_index():
    frame = pytest.importorskip("pandas").DataFrame(X, NUMBERS, list("abcd"))
    (model := linear()).fit(frame, X[:, 0], verbose=0)
    more = frame.assign(name=NAMES, number=NUMBERS).iloc[:, ::-1]
    given, outputs = zip(*model.predict_batches(more, batch_size=8), strict=True)
    assert given[1].equals(more.iloc[8:16])
    assert_close(np.concatenate(outputs), model.predict(frame))


@pytest.mark.parametrize("form", [list, iter])
def test_examples_of_different_lengths_keep_their_order_and_their_ids(form):
    x, _ = texts(21)
    examples = [{"tokens": one, "name": name} for one, name in zip(x, NAMES, strict=True)]
    given, outputs = zip(*model_of().predict_batches(form(examples), batch_size=8), strict=True)
    assert list(given) == in_batches({"tokens": x, "name": NAMES})
    assert_close(list(itertools.chain(*outputs)), model_of().predict(x))


def test_a_misspelt_input_is_not_taken_for_an_id():
    model = adapters.Model(lambda x, mask=None: x if mask is None else x * mask)
    with pytest.raises(ValueError, match="Did you mean 'mask'"):
        model.predict_batches({"x": X, "masks": X[:, 0] > 0, "name": NAMES})


def test_outputs_are_each_batchs_own_and_a_last_row_keeps_its_axis():
    model = adapters.Model(lambda x: (x @ x.T, x.mean(), x[:, :1].squeeze()))
    shapes = [tuple(map(np.shape, own)) for _, own in model.predict_batches(X, batch_size=20)]
    assert shapes == [((20, 20), (), (20,)), ((1, 1), (), (1,))]


def test_an_endless_stream_is_held_one_batch_at_a_time():
    drawn = []

    def endless():
        while True:
            drawn.append(weakref.ref(batch := X + len(drawn)))
            yield batch

    for number, (batch, outputs) in zip(range(9), linear().predict_batches(endless), strict=False):
        assert len(drawn) == number + 1
        assert_close(outputs, batch.sum(1), 1e-4)
    gc.collect()
    assert sum(one() is not None for one in drawn) == 1


def test_all_batches_have_the_weights_of_the_call_and_the_noise_of_predict():
    model = adapters.Model(
        lambda params, x, rng: params + jax.random.normal(rng, x.shape), params=np.ones(4)
    )
    expected, outputs = model.predict(batches(X, size=7)), []
    for _, own in model.predict_batches(batches(X, size=7)):
        outputs.append(own)
        model.params = model.params + 1
    assert_close(np.concatenate(outputs), expected)


def test_a_policy_samples_anew_for_each_seed():
    policy = adapters.Model(lambda x, rng: jax.random.categorical(rng, 0 * x))
    actions = [tuple(policy.predict_on_batch(X, seed=seed)) for seed in (0, 1, 2, 1)]
    assert len(set(actions)) == 3
    assert actions[1] == actions[3] == tuple(policy.predict(X, seed=1))
    assert tuple(policy.predict_on_batch(X)) == tuple(policy.predict(X))


def test_a_seed_allows_dropout_for_its_own_call_alone():
    model = adapters.Model(lambda x, rng: x * jax.random.bernoulli(rng, 0.5, x.shape))
    assert (model.predict_on_batch(X, seed=0) == 0).any()
    with pytest.raises(ValueError, match="ropout"):
        model.predict_on_batch(X)
