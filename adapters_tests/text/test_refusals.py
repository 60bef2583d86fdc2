"""What reads the padding is refused, and so are examples that cannot be right."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters import nn
from adapters_tests.text.sequences import (
    CLASSES,
    classify,
    model_of,
    one_at_a_time,
    start,
    tag,
    texts,
)
from adapters_tests.tools import assert_close, same_bits

QUIET = {"batch_size": 8, "shuffle": False, "verbose": 0}


def attention(hidden, mask=None):
    scores = hidden @ hidden.mT
    return jax.nn.softmax(scores if mask is None else jnp.where(mask, scores, -jnp.inf)) @ hidden


def in_both_directions(hidden):
    return jnp.cumsum(hidden[:, ::-1], 1)[:, ::-1] / 9


READERS = {
    "mean": lambda hidden, _: hidden.mean(1),
    "max": lambda hidden, _: hidden.max(1),
    "last": lambda hidden, _: hidden[:, -1],
    "attention": lambda hidden, _: attention(hidden)[:, 0],
    "backwards": lambda hidden, _: in_both_directions(hidden)[:, 0],
    "nan": lambda hidden, real: attention(hidden, real & real.mT).sum(1),
}


@pytest.mark.parametrize("call", ["fit", "evaluate", "predict"])
@pytest.mark.parametrize("name", READERS)
def test_a_module_that_reads_the_padding_is_refused(name, call):
    def f(params, tokens):
        return READERS[name](params["table"][tokens], (tokens != 0)[..., None]) @ params["head"]

    x, _ = texts()
    model, data = model_of(f), (x,) if call == "predict" else (x, np.zeros(len(x), int))
    with pytest.raises(
        ValueError, match=r"Padding changes the module's output.*row \d+.*ignore the pad"
    ):
        getattr(model, call)(*data, verbose=0)
    assert same_bits(model.params, start())


def test_one_example_alone_is_refused_too():
    model = model_of(lambda params, tokens: params["table"][tokens].mean(1))
    with pytest.raises(ValueError, match="Padding changes"):
        model.predict(iter([[np.array([1, 2, 3]), np.array([1, 2])]]))


def test_data_without_the_mask_that_earlier_data_had_is_checked_anew():
    def f(params, tokens, mask=None):
        return jnp.average(tokens, 1, mask)

    model, (x, _) = model_of(f), texts()
    masks = [[1] * len(text) for text in x]
    assert_close(model.predict({"tokens": x, "mask": masks}), np.array([*map(np.mean, x)]))
    with pytest.raises(ValueError, match="Padding changes"):
        model.predict({"tokens": x})


def test_the_refusal_has_a_way_out():
    model = model_of(lambda params, tokens: params["table"][tokens].mean(1), allow="padding")
    expected = start()["table"][np.pad([1, 2, 3], (0, 13))].mean(0)
    assert_close(model.predict([[1, 2, 3], [4]])[0], expected)


def test_a_gate_that_starts_at_zero_hides_nothing():
    def f(params, tokens):
        return classify(params, tokens) + params["gate"] * tag(params, tokens)[:, -1]

    x, _ = texts()
    with pytest.raises(ValueError, match="Padding changes"):
        model_of(f, params=start() | {"gate": jnp.zeros(())}).fit(x, np.zeros(len(x), int), **QUIET)


def test_statistics_over_the_positions_are_refused_in_training_alone():
    module = nn.Sequential(
        [nn.Embedding(50, 8), nn.BatchNorm(), nn.Dropout(0.5), nn.Linear(CLASSES)]
    )
    (x, y), model = texts(), model_of(module, params=None)
    assert len(model.predict(x)) == len(x)
    with pytest.raises(ValueError, match=r"Padding changes.*batch statistics"):
        model.fit(x, y, **QUIET)


def test_a_module_for_one_length_says_where_it_failed():
    module = nn.Sequential([nn.Embedding(50, 8), nn.Flatten(), nn.Linear(CLASSES)])
    with pytest.raises((TypeError, ValueError), match=r"differ in length.*row \d+"):
        model_of(module, params=None).predict(texts()[0])


def values(y_true, y_pred):
    return optax.softmax_cross_entropy_with_integer_labels(y_pred, jnp.maximum(y_true, 0))


@pytest.mark.parametrize(
    "loss",
    [
        lambda y_true, y_pred: values(y_true, y_pred).mean(),
        lambda y_true, y_pred: values(y_true, y_pred).sum(1),
        lambda x, y_pred: values(x % CLASSES, y_pred).mean(1),
    ],
)
@pytest.mark.parametrize("allow", [(), "unweighted"])
def test_a_loss_that_reads_the_padding_is_refused(loss, allow):
    with pytest.raises(ValueError, match=r"(?s)one value for each|one per value"):
        model_of(loss=loss, allow=allow).fit(*texts(), **QUIET)


def test_a_loss_that_masks_by_itself_is_not():
    def shifted(y_true, y_pred):
        return values(y_true[:, 1:], y_pred[:, :-1]), y_true[:, 1:] >= 0

    x, y = texts()
    model = model_of(loss=shifted, pad={"x": 0, "y": -1})
    model.fit(x, y, **QUIET)
    expected, _ = one_at_a_time(tag, start(), [a[:-1] for a in x], [a[1:] for a in y], 8)
    assert_close(model.params, expected)
    with pytest.raises(ValueError, match="weights"):  # Nothing would mask the labels for a metric.
        model_of(loss=shifted, metrics=["accuracy"], pad={"x": 0, "y": -1}).fit(x, y, **QUIET)


def in_batches(x, y):
    return iter((x[i : i + 8], y[i : i + 8]) for i in range(0, len(x), 8))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (x.clear(), y.clear()), "{} is empty in x"),
        (lambda x, y: y.clear(), "{} is empty in y"),
        (lambda x, y: y.pop(), "{} has 40 items in x and 39 in y"),
        (lambda x, y: y.extend([0] * 30), "{} has 40 items in x and 70 in y"),
        (lambda x, y: x.__setitem__(0, None), "{} has the shape"),
        (lambda x, y: y.__setitem__(3, 77), "label 77.*{}"),
    ],
)
def test_a_bad_example_is_named(spoil, message):
    x, y = texts()
    x[13], y[13] = [1] * 40, [1] * 40
    spoil(x[13], y[13])
    model = model_of()
    with pytest.raises(ValueError, match="(?s)" + message.format(r"row 13 \(from 0\)")):
        model.fit(x, y, batch_size=8, verbose=0)
    assert same_bits(model.params, start())
    with pytest.raises(ValueError, match="(?s)" + message.format("row 5 of the batch")):
        model.fit(in_batches(x, y), verbose=0)


def test_weights_must_be_as_many_as_the_labels():
    x, y = texts()
    weights = [[1.0] * (len(labels) + (row == 4)) for row, labels in enumerate(y)]
    with pytest.raises(ValueError, match=r"row 4 .* in y and .* in sample_weight"):
        model_of().fit(x, y, sample_weight=weights, **QUIET)


@pytest.mark.parametrize(
    "form", [list, lambda x: [*map(np.array, x)], lambda x: {"tokens": [*map(np.array, x)]}]
)
def test_without_pad_the_error_says_to_pass_it(form):
    with pytest.raises(ValueError, match=r"pad=0"):
        model_of(classify, pad=None).fit(form(texts()[0]), np.zeros(22, int), **QUIET)


def test_a_bad_pad_is_refused():
    with pytest.raises(TypeError, match="pad takes the number"):
        model_of(pad=True)
    with pytest.raises(ValueError, match=r"pad names 'token'.*'tokens'"):
        model_of(pad={"token": 0}).predict({"tokens": texts()[0]})


def test_a_nan_names_its_example():
    frames = [np.ones((3 + row % 5, 8), "f") for row in range(20)]
    frames[11][2, 0] = np.nan
    model = model_of(lambda params, x: x @ params["head"])
    with pytest.raises(adapters.NonFiniteError, match="row 11"):
        model.fit(frames, [[0] * len(one) for one in frames], batch_size=4, verbose=0)
