"""A batch runs as parts, and inference sorts, only where that gives the batch's own result."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters_tests.text.sequences import (
    CLASSES,
    classify,
    in_parts,
    lengths_line,
    model_of,
    one_at_a_time,
    start,
    tag,
    texts,
)
from adapters_tests.tools import assert_close, same_bits

QUIET = {"batch_size": 8, "shuffle": False, "verbose": 0}


def first_labels(x):
    return np.array([text[0] % CLASSES for text in x])


def mean_loss(y_true, y_pred):
    return optax.softmax_cross_entropy_with_integer_labels(y_pred, y_true).mean()


def by_example(x, y_pred):
    return jnp.square(y_pred[:, 0]).sum(-1)


def contrastive(y_pred):
    return optax.softmax_cross_entropy_with_integer_labels(
        y_pred @ y_pred.T, jnp.arange(len(y_pred))
    )


def centred(params, tokens):
    return (logits := classify(params, tokens)) - logits.mean(0)


def confident(y_true, y_pred):
    values = optax.softmax_cross_entropy_with_integer_labels(y_pred, y_true)
    return {"loss": (values, jax.nn.softmax(y_pred).max(-1))}


def own_loss(module, batch):
    return mean_loss(batch[1], module(batch[0]))


class OwnStep(adapters.Trainer):
    def train_step(self, state, batch):
        return super().train_step(state, batch._replace(x=batch.x // 2))


class Halving(adapters.Trainer):
    def apply_gradients(self, state, grads):
        return super().apply_gradients(state, jax.tree.map(lambda g: g / 2, grads))


PARTS = "parts of"
BY_TOKEN = {
    "several terms": (
        {"loss": ["crossentropy", by_example, adapters.losses.L2(weight=0.01)]},
        PARTS,
    ),
    "metrics": ({"metrics": ["accuracy", "perplexity", "f1_score"]}, PARTS),
    "accumulation": ({"loss": ["crossentropy", by_example], "accumulate_steps": 2}, PARTS),
    "an average": ({"ema": 0.5, "freeze": "table", "on_nonfinite": "skip"}, PARTS),
    "preprocess": ({"preprocess": lambda batch: batch._replace(x=batch.x // 2)}, PARTS),
    "apply_gradients": ({"trainer": Halving}, PARTS),
    "train_step": ({"trainer": OwnStep}, "train_step of its own"),
    "grad_norm": ({"metrics": ["grad_norm"]}, "a metric needs the whole batch"),
    "a line search": ({"optimizer": optax.lbfgs()}, "evaluates the loss again"),
}
BY_EXAMPLE = {
    "a mean": ({"loss": mean_loss}, PARTS),
    "a loss that calls the module": ({"loss": own_loss}, PARTS),
    "a contrastive loss": ({"loss": contrastive}, "the log 'loss' depends on which examples"),
    "a root of a mean": (
        {"loss": lambda y_true, y_pred: mean_loss(y_true, y_pred) ** 0.5},
        "'loss' depends",
    ),
    "a mean over the batch": ({"f": centred}, "the module's output depends on which examples"),
    "weights from the model": ({"loss": confident}, "weights of the loss depend on the model"),
}


@pytest.mark.parametrize("name", BY_TOKEN | BY_EXAMPLE)
def test_parts_change_nothing_and_inspect_says_why(name):
    (x, y), (options, why) = texts(21), (BY_TOKEN | BY_EXAMPLE)[name]
    if name in BY_EXAMPLE:
        y, options = first_labels(x), {"f": classify} | options
    split, whole = model_of(**options), model_of(**options)
    with in_parts():
        logs = split.fit(x, y, epochs=2, **QUIET).history
        assert why in lengths_line(split, x[:8], y[:8])
    assert_close(logs, whole.fit(x, y, epochs=2, **QUIET).history)
    assert_close((split.params, split.ema_params), (whole.params, whole.ema_params))


def test_batch_statistics_after_pooling_keep_the_batch_whole():
    @adapters.nn.to_module
    def module(tokens):
        return adapters.nn.BatchNorm()(adapters.nn.Linear(CLASSES)(classify(start(), tokens)))

    x, _ = texts()
    with in_parts():
        line = lengths_line(model_of(module(), params=None), x[:8], first_labels(x)[:8])
    assert "runs whole" in line
    assert "changes its states" in line


def test_a_tiny_module_is_not_worth_parts_and_inspect_builds_nothing():
    (x, y), model = texts(8), model_of(adapters.nn.Embedding(50, CLASSES), params=None)
    assert "whole, with 'x' padded to 48, since parts would cost more" in lengths_line(model, x, y)
    assert model.params is None


def test_inference_keeps_the_batches_of_examples_that_affect_each_other():
    x, _ = texts(24)
    model = model_of(centred, contrastive)
    outputs = [
        jnp.concatenate([classify(start(), np.array([t])) for t in x[i : i + 8]])
        for i in (0, 8, 16)
    ]
    outputs = [batch - batch.mean(0) for batch in outputs]
    assert_close(model.predict(x, batch_size=8), np.concatenate(outputs))
    loss = np.mean([contrastive(batch) for batch in outputs])
    assert model.evaluate(x, batch_size=8, verbose=0)["loss"] == pytest.approx(loss, rel=1e-5)


def test_inference_sorts_unless_batches_are_counted_or_watched():
    (x, _), shapes = texts(24, lengths=(3, 4, 40)), []

    def f(params, tokens):
        jax.debug.callback(lambda seen: shapes.append(seen.shape), tokens)
        return tag(params, tokens)

    model, seen = model_of(f), []
    everything = model.predict(x, batch_size=8)
    assert shapes[-1] == (8, 16)
    hook = adapters.callbacks.LambdaCallback(
        on_predict_batch_end=lambda _, logs: seen.extend(logs["outputs"])
    )
    model.predict(x, batch_size=8, callbacks=[hook])
    assert_close(seen, everything)
    assert_close(model.predict(x, batch_size=8, steps=1), everything[:8])


def test_each_part_has_noise_of_its_own():
    def f(params, tokens, rng):
        return params["table"][tokens] * jax.random.normal(rng, (len(tokens), 1, 1))

    x = [[row + 1] * (16 if row < 6 else 90) for row in range(8)]
    model = model_of(f, lambda y_pred: y_pred[:, 0, 0])
    with in_parts():
        model.fit(x, **QUIET)
        assert PARTS in lengths_line(model, x, None)
    assert len(np.unique((model.params["table"] - start()["table"])[1:9, 0].round(5))) == 8


@pytest.mark.parametrize("on_nonfinite", ["raise", "skip"])
def test_a_nan_in_one_part_changes_no_weight(on_nonfinite):
    frames = [np.ones((length, 8), "f") for length in (5, 5, 6, 6, 7, 7, 90, 90)]
    frames[7][2, 0] = np.nan
    model = model_of(lambda params, x: x @ params["head"], on_nonfinite=on_nonfinite)
    with in_parts(), pytest.raises(adapters.NonFiniteError):
        model.fit(frames, [[0] * len(one) for one in frames], **QUIET)
    assert same_bits(model.params, start())


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_parts_in_16_bits(precision):
    (x, y), model, wide = texts(), model_of(precision=precision), model_of()
    with in_parts():
        for one in (model, wide):
            one.fit(x, y, **QUIET)
        assert PARTS in lengths_line(model, x[:8], y[:8])
    assert_close(model.params, wide.params, 3e-3)


@pytest.mark.parametrize("is_stream", [False, True])
def test_parts_in_the_loop_that_an_accelerator_runs(monkeypatch, is_stream):
    (x, y), model = texts(44), model_of()
    expected, _ = one_at_a_time(tag, start(), x, y, 8)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with in_parts():
        model.fit(*([zip(x, y, strict=True)] if is_stream else [x, y]), **QUIET)
        assert PARTS in lengths_line(model, x[:8], y[:8])
    assert_close(model.params, expected)
