"""`total_steps` and `clip_norm`."""

import copy

import jax
import numpy as np
import optax
import pytest

import adapters
from adapters_tests.text.sequences import in_parts, model_of, start, texts
from adapters_tests.tools import Crash, CrashAt, assert_close, batches, linear, points, same_bits

X, Y = points(40)
T = X[:, 0]
FIT = {"batch_size": 8, "verbose": 0}


def decaying(total_steps):
    return optax.adam(optax.linear_schedule(0.1, 0, total_steps))


@pytest.mark.parametrize(
    ("data", "options", "accumulated"),
    [
        ((X, T), {"epochs": 3}, 1),
        ((X, T), {"epochs": 3, "initial_epoch": 1, "validation_split": 0.1}, 2),
        ((X[:37], T[:37]), {"epochs": 2, "drop_remainder": True}, 1),
        ((batches(X, T),), {"epochs": 2}, 1),
        ((lambda: batches(X, T),), {"epochs": 2, "steps_per_epoch": 4}, 3),
        ((lambda: batches(X, T),), {"max_steps": 7}, 2),
    ],
)
def test_total_steps_is_what_the_fit_makes(data, options, accumulated):
    totals = []
    model = linear(
        optimizer=lambda total_steps: totals.append(total_steps) or "sgd",
        accumulate_steps=accumulated,
    )
    model.fit(*data, **options, **FIT)
    assert totals == [model.step]


def test_each_fit_has_a_whole_schedule_of_its_own():
    model, by_hand = linear(optimizer=decaying), linear()
    model.evaluate(X, T, **FIT)
    assert model.inspect(X, T).plan
    for length, total in (({"epochs": 2}, 10), ({"max_steps": 13}, 3)):
        by_hand.optimizer = decaying(total)
        for one in (model, by_hand):
            one.fit(X, T, **length, **FIT)
        assert same_bits(model.params, by_hand.params)
    assert same_bits(copy.deepcopy(model).opt_state, by_hand.opt_state)


@pytest.mark.parametrize("is_same_model", [False, True])
@pytest.mark.parametrize("length", [{"epochs": 3}, {"max_steps": 14}])
def test_a_resumed_run_keeps_its_schedule(tmp_path, length, is_same_model):
    unbroken, model = linear(optimizer=decaying), linear(optimizer=decaying)
    unbroken.fit(X, T, **length, **FIT)
    with pytest.raises(Crash):
        model.fit(X, T, callbacks=[CrashAt(1, 2)], checkpoint_dir=tmp_path, **length, **FIT)
    model = model if is_same_model else linear(optimizer=decaying)
    model.fit(X, T, checkpoint_dir=tmp_path, **length, **FIT)
    assert same_bits(model.params, unbroken.params)
    with pytest.raises(ValueError, match="the length of its schedule"):
        linear(optimizer=decaying).fit(X, T, checkpoint_dir=tmp_path, epochs=9, **FIT)


def test_members_and_the_values_of_a_dict_may_ask_too():
    def build(rate):
        def optimizer(total_steps):
            return optax.sgd(optax.linear_schedule(rate, 0, total_steps))

        return linear(optimizer={"w": optimizer})

    (ensemble := adapters.Ensemble(build, rate=[0.1, 0.2])).fit(X, T, **FIT)
    (alone := linear(optimizer=optax.sgd(optax.linear_schedule(0.2, 0, 5)))).fit(X, T, **FIT)
    assert_close(ensemble[1].params, alone.params)


def test_an_unknown_total_is_an_error():
    model = linear(optimizer=decaying)
    with pytest.raises(ValueError, match="Pass max_steps or steps_per_epoch"):
        model.fit(iter(batches(X, T)), verbose=0)
    with pytest.raises(ValueError, match="only fit knows"):
        model.train_on_batch(X, T)
    with pytest.raises(TypeError, match="whose argument is called total_steps"):
        linear(optimizer=optax.adam)


def length_of_step(model, before):
    return float(optax.tree.norm(optax.tree.sub(model.params, before)))


def test_clipping_is_optaxs(family):
    def trained(optimizer, **options):
        model = adapters.Model(family.classifier(), "crossentropy", None, optimizer, **options)
        model.fit(X, Y, **FIT)
        return model.params

    by_optax = optax.chain(optax.clip_by_global_norm(0.9), optax.sgd(0.1))
    assert_close(trained(optax.sgd(0.1), clip_norm=0.9), trained(by_optax))


@pytest.mark.parametrize(
    "options",
    [{}, {"accumulate_steps": 3}, {"freeze": "table"}, {"precision": "float16"}],
    ids=str,
)
def test_one_norm_spans_a_dict_of_optimizers_and_all_parts_of_an_update(options):
    optimizer = {"bias": optax.sgd(1.0), "*": optax.sgd(1.0)}
    model = model_of(optimizer=optimizer, clip_norm=0.01, **options)
    with in_parts():
        model.fit(*texts(24), batch_size=24 // options.get("accumulate_steps", 1), verbose=0)
    assert length_of_step(model, start()) == pytest.approx(0.01, rel=1e-3)


def test_a_trainer_clips_and_a_short_gradient_stays():
    def after(**options):
        trainer = adapters.Trainer(adapters.nn.Linear(1), "mse", None, optax.sgd(1.0), **options)
        state = trainer.init(jax.random.key(0), (X, T))
        return trainer.train_step(state, (X, T))[0], state.params

    assert same_bits(after(clip_norm=1e3)[0].params, after()[0].params)
    assert length_of_step(*after(clip_norm=0.5)) == pytest.approx(0.5)


@pytest.mark.parametrize("norm", [0, -1, np.nan, "1"])
def test_a_norm_that_cannot_be_meant_is_refused(norm):
    with pytest.raises(ValueError, match="clip_norm"):
        linear(clip_norm=norm)
