"""What people who know Keras expect of a model from any framework."""

import numpy as np
import optax
import pytest

import adapters
from adapters.callbacks import LambdaCallback, LearningRateScheduler
from adapters_tests.tools import assert_close, classifier, linear, points, same_bits

X, Y = points(64)
QUIET = {"shuffle": False, "verbose": 0}


@pytest.mark.costly
def test_an_optimizer_by_name_is_optax_with_the_defaults_of_keras(family):
    named, plain = (
        classifier(family, optimizer="SGD"),
        classifier(family, optimizer=optax.sgd(0.01)),
    )
    for model in (named, plain):
        model.fit(X, Y, **QUIET)
    assert_close(named.params, plain.params)
    assert named.optimizer == "SGD" and named.learning_rate == pytest.approx(0.01)


def test_an_unknown_optimizer_gets_a_suggestion():
    with pytest.raises(ValueError, match=r"no optimizer called 'adamm'.*'adam'"):
        linear(optimizer="adamm")


@pytest.mark.parametrize(
    "schedule", [lambda epoch: 0.005 / 2**epoch, lambda epoch, rate: rate / np.float32(2)]
)
def test_a_scheduler_sets_the_rate_of_each_epoch(schedule):
    model, w = linear(optimizer="sgd"), np.ones(4)
    callbacks = [LearningRateScheduler(schedule)]
    history = model.fit(X, Y, batch_size=64, epochs=3, callbacks=callbacks, **QUIET).history
    for rate in (rates := [0.005, 0.0025, 0.00125]):
        w = w - rate * 2 * X.T @ (X @ w - Y) / 64
    assert_close([history["learning_rate"], model.params], [rates, w], atol=1e-6)


def test_a_scheduler_that_cannot_work_fails_before_the_first_step():
    for model, rate, cause in [
        (linear(), 0.1, "not expose"),
        (linear(optimizer="sgd"), -1, "rate"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.fit(X, Y, callbacks=[LearningRateScheduler(lambda _, __, new=rate: new)], **QUIET)
        assert model.step == 0


def test_metrics_come_as_a_list_or_alone():
    errors = X.sum(1) - Y
    expected = [(errors**2).mean(), abs(errors).mean()]
    both = linear(metrics="mae").evaluate(X, Y, verbose=0, return_dict=False)
    assert both == pytest.approx(expected)
    assert linear().evaluate(X, Y, verbose=0, return_dict=False) == pytest.approx(expected[0])


def test_a_hook_can_end_an_evaluation_a_validation_or_a_prediction():
    model = linear(optimizer=optax.sgd(0.0))
    stop = LambdaCallback(
        on_test_batch_end=lambda batch, logs: setattr(model, "stop_evaluating", batch == 1),
        on_predict_batch_end=lambda batch, logs: setattr(model, "stop_predicting", batch == 1),
    )
    options, first = {"batch_size": 8, "callbacks": [stop], "verbose": 0}, X[:16].sum(1)
    loss = pytest.approx(((first - Y[:16]) ** 2).mean())
    assert model.evaluate(X, Y, **options)["loss"] == loss
    assert_close(model.predict(X, **options), first)
    history = model.fit(X, Y, epochs=2, validation_data=(X, Y), **options).history
    assert history["val_loss"] == [loss, loss]
    assert len(model.predict(X, batch_size=8, callbacks=[], verbose=2)) == 64


def test_a_model_that_is_wrapped_again_is_the_same_model():
    model = linear()
    adapters.Model(model).fit(X, Y, **QUIET)
    assert model.step == 2
    with pytest.raises(TypeError, match=r"Model already.*'loss', 'seed'.*compile"):
        adapters.Model(model, "mae", seed=1)


def test_repr_says_what_the_model_is():
    model = linear(metrics=["mae", adapters.metrics.R2Score()], optimizer={"*": "adam"})
    model.fit(X, Y, **QUIET)
    assert repr(model) == (
        "<Model of function '<lambda>', loss='mse', metrics=['mae', r2_score], "
        "optimizer={'*': 'adam'}, 4 params, step 2>"
    )


def test_a_module_with_weights_saves_and_summarises_without_data(family, tmp_path):
    model, path = classifier(family), tmp_path / "model.safetensors"
    assert "object at" not in repr(model)
    if model.params is None:
        for call in (model.summary, lambda: model.save(path)):
            with pytest.raises(RuntimeError, match=r"model\.init\(x\)"):
                call()
        model.init(X)
    assert "Trainable" in model.summary()
    model.save(path)
    other = classifier(family, seed=1)
    other.load(path)
    assert same_bits(other.params, model.params)
