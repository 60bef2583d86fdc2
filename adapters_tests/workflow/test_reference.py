"""A loss's `reference` is the module as it was before LoRA."""

import jax
import numpy as np
import optax
import pytest

import adapters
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


@pytest.mark.parametrize("options", [{}, {"remat": True, "precision": "bfloat16"}], ids=str)
def test_preference_tuning_starts_at_ln_2_and_improves(family, options):
    if options and not family.__name__.endswith(("nnx", "function")):
        pytest.skip("One module that the loss gets itself, and one that it does not, will do.")

    def loss(module, reference, batch):
        is_by_row = family.__name__.endswith("equinox")
        return dpo(jax.vmap(module) if is_by_row else module, reference, batch)

    x, net = np.arange(16).reshape(4, 4), adapters.lora(family.tagger(1), "*")
    model = adapters.Model(
        net,
        lambda module, reference, batch: loss(module, reference, batch)[:, 0],
        optimizer=optax.sgd(1.0),
        **options,
    )
    losses = model.fit({"chosen": x, "rejected": x + 20}, epochs=3, verbose=0).history["loss"]
    assert losses[0] == pytest.approx(np.log(2), abs=1e-2 if options else 1e-6)
    assert losses[2] < losses[0] - 0.05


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
        (lambda net: adapters.lora(net, "kernel", train="bias"), "would drift as 'bias' trains"),
    ],
)
def test_a_reference_that_would_move_is_refused(wrap, message):
    model = adapters.Model(wrap(adapters.nn.Linear(2)), dpo, optimizer=optax.sgd(0.1))
    with pytest.raises(ValueError, match=message):
        model.fit(PAIRS, verbose=0)
