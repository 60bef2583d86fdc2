"""Cross-entropy over many classes makes no array of all logits, and changes no result."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters import losses, metrics
from adapters_tests.tools import assert_close

CLASSES, ROWS, LENGTH, WIDTH = 4000, 8, 100, 8
LOGITS_BYTES = 4 * ROWS * LENGTH * CLASSES
IGNORING = losses.Crossentropy(ignore_label=-1)


def text():
    random = np.random.default_rng(0)
    x = random.integers(50, size=(ROWS, LENGTH))
    return x, np.where(random.random(x.shape) < 0.6, -1, x)


def by_hand(y_true, y_pred):
    """A function that the library knows nothing about, and so gives all the logits."""
    values = optax.softmax_cross_entropy_with_integer_labels(y_pred, jnp.maximum(y_true, 0))
    return values, y_true >= 0


def is_chunked(model, x, y):
    return model.inspect(x, y).arrays[0].bytes < LOGITS_BYTES / 2


def test_each_family_trains_as_on_all_logits(family):
    x, y = text()
    model, plain = (
        adapters.Model(family.tagger(CLASSES), loss, optimizer=optax.sgd(1.0))
        for loss in (IGNORING, by_hand)
    )
    assert is_chunked(model, x, y)
    assert not is_chunked(plain, x, y)
    assert model.train_on_batch(x, y) == pytest.approx(plain.train_on_batch(x, y), rel=1e-5)
    assert_close(model.params, plain.params)


def start():
    random = np.random.default_rng(1)
    shapes = {"table": (CLASSES, WIDTH), "head": (WIDTH, CLASSES), "bias": (CLASSES,), "scale": ()}
    return {name: np.float32(random.normal(size=shape) / 2) for name, shape in shapes.items()}


HEADS = {
    "tied": lambda p, h: h @ p["table"].T,
    "einsum": lambda p, h: jnp.einsum("vd,bld->blv", p["table"], h) + p["bias"],
    "scaled": lambda p, h: (h @ p["head"] + p["bias"]) * p["scale"] / 2,
    "soft_capped": lambda p, h: 3 * jnp.tanh(h @ p["head"] / 3),
    "flattened": lambda p, h: (h.reshape(-1, WIDTH) @ p["head"]).reshape(ROWS, LENGTH, -1),
    "cut_vocabulary": lambda p, h: (h @ p["head"])[..., :-7],
    "checkpointed": jax.checkpoint(lambda p, h: h @ p["head"] + p["bias"]),
}
OTHER_HEADS = {
    "log_softmax": lambda p, h: jax.nn.log_softmax(h @ p["head"]),
    "across_positions": lambda p, h: jnp.cumsum(h @ p["head"], 1) / 10,
    "bias_by_position": lambda p, h: h @ p["head"] * h[..., :1],
    "in_a_loop": lambda p, h: jax.lax.map(lambda row: row @ p["head"], h),
    "into_a_loop": lambda p, h: jax.lax.map(lambda row: 2 * row, h @ p["head"]),
}


def module(head):
    return lambda params, x: head(params, params["table"][x])


@pytest.mark.parametrize("name", HEADS | OTHER_HEADS)
def test_a_head_gives_the_gradient_that_jax_does(name):
    (x, y), f, params = text(), module((HEADS | OTHER_HEADS)[name]), start()
    weights = np.float32(np.random.default_rng(2).random(y.shape))
    loss = losses.Crossentropy(ignore_label=-1, label_smoothing=0.1, weight=2)
    model = adapters.Model(f, loss, optimizer=optax.sgd(1.0), params=params)

    def reference(params):
        logits, counted = f(params, x), weights * (y >= 0)
        shares = optax.smooth_labels(jax.nn.one_hot(y, logits.shape[-1]), 0.1)
        return 2 * (optax.softmax_cross_entropy(logits, shares) * counted).sum() / counted.sum()

    value, grads = jax.jit(jax.value_and_grad(reference))(params)
    assert is_chunked(model, x, y) == (name in HEADS)
    assert model.train_on_batch(x, y, weights)["loss"] == pytest.approx(float(value), rel=1e-5)
    assert_close(model.params, jax.tree.map(np.subtract, params, grads))


def test_metrics_share_the_chunks():
    (x, y), f, params = text(), module(HEADS["tied"]), start()
    scores = ["accuracy", "perplexity", metrics.TopKAccuracy(k=300), "crossentropy"]
    model = adapters.Model(f, IGNORING, scores, optax.sgd(0.0), params=params)
    logits, labels = np.float64(f(params, x))[y >= 0], y[y >= 0]
    own = logits[np.arange(len(labels)), labels]
    loss = np.mean(np.log(np.exp(logits).sum(-1)) - own)
    expected = {
        "loss": loss,
        "accuracy": np.mean(logits.argmax(-1) == labels),
        "perplexity": np.exp(loss),
        "top_k_accuracy": np.mean((logits > own[:, None]).sum(-1) < 300),
        "crossentropy": loss,
    }
    assert is_chunked(model, x, y)
    assert 0 < expected["accuracy"] < expected["top_k_accuracy"]
    assert model.evaluate(x, y, verbose=0) == pytest.approx(expected, rel=1e-5)
    assert model.train_on_batch(x, y) == pytest.approx(expected, rel=1e-5)


def test_a_nan_among_the_scored_logits_voids_the_accuracy():
    (x, y), params = text(), start()
    params["head"][0, 5] = np.nan
    model = adapters.Model(module(HEADS["soft_capped"]), IGNORING, ["accuracy"], params=params)
    assert np.isnan(model.evaluate(x, y, verbose=0)["accuracy"])


def test_a_loss_of_optax_is_chunked_too():
    (x, _), f, loss = text(), module(HEADS["tied"]), optax.softmax_cross_entropy_with_integer_labels
    model = adapters.Model(f, loss, optimizer=optax.sgd(1.0), params=start())
    assert is_chunked(model, x, x)
    assert model.train_on_batch(x, x)["loss"] == pytest.approx(
        float(loss(f(start(), x), x).mean()), 1e-5
    )


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"precision": "bfloat16"}, 2e-2),
        ({"precision": "float16"}, 3e-3),
        ({"remat": True}, 1e-5),
        ({"accumulate_steps": 2}, 1e-5),
        ({"lora": True}, 1e-5),
        ({"lora": True, "remat": True, "precision": "bfloat16"}, 3e-2),
    ],
    ids=str,
)
def test_options_keep_the_chunks_and_the_result(options, tolerance):
    (x, y), f, options = text(), module(HEADS["einsum"]), dict(options)
    f = adapters.lora(f, "table", rank=2) if options.pop("lora", False) else f
    model, plain = (
        adapters.Model(f, loss, optimizer=optax.sgd(1.0), params=start(), **options)
        for loss in (IGNORING, by_hand)
    )
    assert is_chunked(model, x, y)
    moves = []
    for one in (model, plain):
        one.init(x, y)
        before = one.params
        one.fit(x, y, batch_size=ROWS, epochs=2, shuffle=False, verbose=0)
        moves.append(
            np.concatenate(jax.tree.leaves(jax.tree.map(np.subtract, one.params, before)), None)
        )
    assert np.linalg.norm(moves[0] - moves[1]) < tolerance * np.linalg.norm(moves[1])


def test_a_batch_with_nothing_to_score_changes_no_weight():
    (x, y), params = text(), start()
    model = adapters.Model(module(HEADS["tied"]), IGNORING, optimizer=optax.sgd(1.0), params=params)
    model.fit(iter([(x, np.full_like(y, -1))]), verbose=0)
    assert_close(model.params, params, 0)


def test_an_ensemble_equals_its_members_alone():
    x, y = text()

    def make(rate):
        f = module(HEADS["scaled"])
        return adapters.Model(f, IGNORING, optimizer=optax.sgd(rate), params=start())

    ensemble, alone = adapters.Ensemble(make, rate=[0.5, 1.0]), make(1.0)
    for one in (ensemble, alone):
        one.fit(x, y, batch_size=ROWS, verbose=0)
    assert_close(ensemble[1].params, alone.params)


def test_temporaries_are_a_small_part_of_the_logits():
    params = {"table": jnp.zeros((50_000, 64))}
    model = adapters.Model(
        module(HEADS["tied"]), "crossentropy", ["accuracy"], "adam", params=params
    )
    tokens = jax.ShapeDtypeStruct((8, 1024), "int32")
    assert model.inspect(tokens, tokens).memory["temporaries"] < 8192 * 50_000 * 4 / 4
