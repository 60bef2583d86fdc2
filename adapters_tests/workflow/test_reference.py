"""A loss's `reference` is the module as it was before LoRA."""

import jax
import numpy as np
import optax
import pytest

import adapters
from adapters_tests import zoo
from adapters_tests.text.sequences import classify, in_parts, start, texts
from adapters_tests.tools import assert_close, points
from adapters_tests.zoo import frozen_body

X, _ = points(16)
PAIRS = {"chosen": X, "rejected": -X}


def dpo(module, reference, batch):
    def gain(x):
        return (module(x) - reference(x))[:, 0]

    return -jax.nn.log_sigmoid(gain(batch["chosen"]) - gain(batch["rejected"]))


def test_the_reference_stays_the_base_in_inference_mode(family):
    def away(y_pred, x, reference):
        return -y_pred[:, 0], {"base": reference(x)[:, 0]}

    expected = adapters.Model(family.classifier(0.5)).predict(X)[:, 0].mean()
    net, inference = adapters.lora(family.classifier(0.5), "*"), frozen_body(family)["inference"]
    freeze = ["*/scale", "*/offset"] if family.__name__.endswith("haiku") else None
    model = adapters.Model(net, away, None, optax.sgd(0.1), inference=inference, freeze=freeze)
    history = model.fit(X, epochs=3, verbose=0).history
    assert model.predict(X)[:, 0].mean() > expected + 0.1
    assert history["base"] == pytest.approx([expected] * 3, abs=1e-6)


def assert_improves_from_ln_2(net, by_row=False, tolerance=1e-6, **options):
    def loss(module, reference, batch):
        return dpo(jax.vmap(module) if by_row else module, reference, batch)

    x = np.arange(16).reshape(4, 4)
    model = adapters.Model(adapters.lora(net, "*"), loss, optimizer=optax.sgd(1.0), **options)
    losses = model.fit({"chosen": x, "rejected": x + 20}, epochs=3, verbose=0).history["loss"]
    assert losses[0] == pytest.approx(np.log(2), abs=tolerance)
    assert losses[2] < losses[0] - 0.05


def test_preference_tuning_starts_at_ln_2_and_improves(family):
    assert_improves_from_ln_2(family.tagger(1), family.__name__.endswith("equinox"))


@pytest.mark.backend("nnx")
def test_it_does_so_in_16_bits_and_with_remat():
    options = {"precision": "bfloat16", "remat": True}
    assert_improves_from_ln_2(zoo.load("nnx").tagger(1), tolerance=1e-2, **options)


def test_pairs_of_different_lengths_train_as_with_a_copy_of_the_base():
    def with_copy(module, batch):
        return dpo(module, lambda x: classify(start(), x), batch)

    def trained(loss):
        net = adapters.lora(classify, "head", rank=2)
        model = adapters.Model(net, loss, optimizer=optax.sgd(1.0), params=start(), pad=0)
        with in_parts():
            model.fit({"chosen": texts(8)[0], "rejected": texts(8, 1)[0]}, epochs=2, verbose=0)
        return model.params

    assert_close(trained(dpo), trained(with_copy))


def test_the_step_holds_no_second_copy_of_the_base():
    base = {"w": np.ones((4, 2**16), np.float32)}
    net = adapters.lora(lambda params, x: x @ params["w"], "w", rank=1)
    model = adapters.Model(net, dpo, optimizer=optax.sgd(0.1), params=base)
    model.fit(PAIRS, verbose=0)
    assert len({a.unsafe_buffer_pointer() for a in jax.live_arrays() if a.shape == (4, 2**16)}) == 1


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda net: net, "this model has none"),
        (
            lambda net: adapters.lora(net, "kernel", train="bias"),
            "drift as training changes 'bias'",
        ),
    ],
)
def test_a_reference_that_would_move_is_refused(wrap, message):
    model = adapters.Model(wrap(adapters.nn.Linear(2)), dpo, optimizer=optax.sgd(0.1))
    with pytest.raises(ValueError, match=message):
        model.fit(PAIRS, verbose=0)


def test_so_is_one_whose_statistics_training_would_change():
    def centred(params, states, x, training):
        mean = (states["mean"] + x.mean(0)) / 2 if training else states["mean"]
        return adapters.OutputStates((x - mean) @ params["w"], params, {"mean": mean})

    def fit(**options):
        weights = {"params": {"w": X[:4]}, "states": {"mean": X[0]}}
        model = adapters.Model(adapters.lora(centred, "w"), dpo, None, "sgd", **weights, **options)
        return model.fit(PAIRS, verbose=0).history["loss"]

    with pytest.raises(ValueError, match="drift as training changes 'mean'"):
        fit()
    assert fit(inference="*") == pytest.approx([np.log(2)])
