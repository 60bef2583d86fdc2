"""A run whose callback changes the model's options resumes with that change, or says why not."""

import numpy as np
import optax
import pytest

import adapters
from adapters import nn
from adapters.callbacks import Callback, LambdaCallback
from adapters_tests.tools import Crash, CrashAt, by_path, classifier, points, same_bits

X, Y = points(40)
T = X[:, :1] - X[:, 1:2]


def two_layers(freeze="linear", **options):
    net = nn.Sequential(nn.Linear(3), nn.BatchNorm(), nn.Linear(1))
    return adapters.Model(net, ["mse", "mae"], optimizer=optax.adam(0.01), freeze=freeze, **options)


def train(model, *hooks, folder=None, y=T):
    model.fit(X, y, batch_size=8, epochs=5, callbacks=hooks, checkpoint_dir=folder, verbose=0)
    return model.params, model.states, model.opt_state


def crash(model, *hooks, folder, at=(3, 2), y=T):
    with pytest.raises(Crash):
        train(model, *hooks, CrashAt(*at), folder=folder, y=y)


def after_two_epochs(change):
    hook = LambdaCallback(on_epoch_end=lambda epoch, logs: epoch == 1 and change(hook.model))
    return hook


class Remembering(Callback):
    """Makes its change after two epochs, and again on a resume."""

    def __init__(self, change):
        self.change, self.is_done = change, False

    def on_epoch_end(self, epoch, logs=None):
        if epoch == 1:
            self.set_state({"is_done": True})

    def get_state(self):
        return {"is_done": self.is_done}

    def set_state(self, state):
        self.is_done = state["is_done"]
        if self.is_done:
            self.change(self.model)


VALUES = {
    "unfreeze": lambda model: setattr(model, "freeze", None),
    "patterns": lambda model: setattr(model, "freeze", ["linear_1", "batch_norm"]),
    "set": lambda model: setattr(model, "freeze", {"linear_1", "batch_norm"}),
    "predicate": lambda model: setattr(model, "freeze", lambda path: "norm" in path),
    "loss_weights": lambda model: model.compile(loss_weights=[np.float32(0.3), 2]),
    "named_optimizer": lambda model: model.compile(optimizer="sgd"),
    "named_loss": lambda model: model.compile(loss="huber"),
}
CODE = {
    "optimizer": lambda model: setattr(model, "optimizer", optax.sgd(0.01, momentum=0.5)),
    "loss": lambda model: setattr(model, "loss", adapters.losses.Huber(delta=0.2)),
    "metrics": lambda model: setattr(model, "metrics", [lambda y_pred: y_pred[:, 0]]),
}


@pytest.mark.parametrize("change", VALUES)
def test_a_value_comes_back_from_the_checkpoint(change, tmp_path):
    unbroken = train(two_layers(), after_two_epochs(VALUES[change]))
    assert not same_bits(unbroken[0], train(two_layers())[0])
    crash(two_layers(), after_two_epochs(VALUES[change]), folder=tmp_path, at=(2, 1))
    crash(two_layers(), after_two_epochs(VALUES[change]), folder=tmp_path)
    assert same_bits(
        train(two_layers(), after_two_epochs(VALUES[change]), folder=tmp_path), unbroken
    )


@pytest.mark.parametrize("change", CODE)
def test_code_comes_back_from_the_callbacks_state(change, tmp_path):
    unbroken = train(two_layers(accumulate_steps=3), Remembering(CODE[change]))
    crash(two_layers(accumulate_steps=3), Remembering(CODE[change]), folder=tmp_path)
    resumed = train(two_layers(accumulate_steps=3), Remembering(CODE[change]), folder=tmp_path)
    assert same_bits(resumed, unbroken)


@pytest.mark.parametrize("eager", [False, pytest.param(True, marks=pytest.mark.costly)])
@pytest.mark.parametrize("change", CODE)
def test_code_that_nobody_assigns_again_is_refused_by_name(change, eager, tmp_path):
    crash(two_layers(run_eagerly=eager), after_two_epochs(CODE[change]), folder=tmp_path)
    model, fresh = two_layers(run_eagerly=eager), two_layers()
    fresh.init(X)
    for _ in range(2):
        with pytest.raises(ValueError, match=f"A callback changed '{change}'.*set_state"):
            train(model, after_two_epochs(CODE[change]), folder=tmp_path)
        assert same_bits((model.params, model.opt_state), (fresh.params, fresh.opt_state))


@pytest.mark.parametrize("name", ["loss", "metrics"])
def test_code_that_traces_like_the_old_is_refused_too(name, tmp_path):
    def error(sign):
        return lambda y_true, y_pred: np.float32(sign) * y_pred[:, 0] - y_true[:, 0]

    def build():
        return adapters.Model(nn.Linear(1), optimizer="sgd", **{"loss": "mse", name: error(1)})

    def change(model):
        new = error(-1) if name == "metrics" else lambda y_true, y_pred: error(1)(y_pred, y_true)
        setattr(model, name, new)

    crash(build(), after_two_epochs(change), folder=tmp_path)
    with pytest.raises(ValueError, match=f"A callback changed '{name}'"):
        train(build(), folder=tmp_path)


def test_a_refused_resume_leaves_the_history(tmp_path):
    model = two_layers()
    earlier = model.fit(X, T, verbose=0).history
    other = two_layers()
    other.fit(X, T, verbose=0)
    crash(other, after_two_epochs(CODE["loss"]), folder=tmp_path)
    with pytest.raises(ValueError, match="A callback changed"):
        train(model, folder=tmp_path)
    assert model.history.history == earlier


@pytest.mark.parametrize("other", [None, [2.0, 1.0]])
def test_a_run_with_other_loss_weights_is_refused(other, tmp_path):
    def build(weights):
        model = two_layers()
        model.compile(loss_weights=weights)
        return model

    crash(build([1.0, 2.0]), folder=tmp_path)
    with pytest.raises(ValueError, match=r"loss_weights was \[1.0, 2.0\]"):
        train(build(other), folder=tmp_path)


def test_a_callback_that_restores_another_optimizer_is_refused(tmp_path):
    crash(two_layers(), Remembering(CODE["optimizer"]), folder=tmp_path)
    other = Remembering(lambda model: setattr(model, "optimizer", optax.sgd(0.03, momentum=0.5)))
    with pytest.raises(ValueError, match=r"the optimizer.*0.01"):
        train(two_layers(), other, folder=tmp_path)


def test_the_changed_model_itself_resumes_and_then_a_new_one(tmp_path):
    def hooks():
        return after_two_epochs(VALUES["unfreeze"]), Remembering(CODE["optimizer"])

    unbroken, model = train(two_layers(), *hooks()), two_layers()
    crash(model, *hooks(), folder=tmp_path, at=(2, 3))
    crash(model, folder=tmp_path, at=(3, 1))
    again = LambdaCallback(on_train_begin=lambda logs: CODE["optimizer"](again.model))
    assert same_bits(train(two_layers(), again, folder=tmp_path), unbroken)


@pytest.mark.parametrize("at", [(0, 2), (2, 0), (2, 3)])
def test_hooks_that_run_again_do_not_repeat_their_changes(at, tmp_path):
    class Phases(Callback):
        def on_train_begin(self, logs=None):
            self.model.freeze = "linear"

        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 2:
                self.model.freeze = None

    unbroken = train(two_layers(None), Phases())
    crash(two_layers(None), Phases(), folder=tmp_path, at=at)
    assert same_bits(train(two_layers(None), Phases(), folder=tmp_path), unbroken)


@pytest.mark.parametrize("name", ["optimizer", "loss"])
def test_a_change_within_an_epoch_outlasts_the_hook_that_began_it(name, tmp_path):
    first, second = {"optimizer": ("adam", "sgd"), "loss": ("mse", "huber")}[name]

    class Switch(Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.compile(**{name: first})

        def on_train_batch_end(self, batch, logs=None):
            if batch == 1:
                self.model.compile(**{name: second})

    def build():
        return adapters.Model(nn.Linear(1), "mse", optimizer="adam")

    crash(build(), Switch(), folder=tmp_path, at=(1, 3))
    assert same_bits(train(build(), Switch(), folder=tmp_path), train(build(), Switch()))


def test_a_hook_that_runs_again_counts_once(tmp_path):
    class Annealing(Callback):
        def __init__(self):
            self.weights = [1.0]

        def on_epoch_begin(self, epoch, logs=None):
            self.weights.append(self.weights[-1] / 2)
            self.model.compile(loss_weights=[1.0, self.weights[-1]])

        def get_state(self):
            return {"weights": self.weights}

        def set_state(self, state):
            self.weights = state["weights"]

    crash(two_layers(), Annealing(), folder=tmp_path)
    resumed = train(two_layers(), Annealing(), folder=tmp_path)
    assert same_bits(resumed, train(two_layers(), Annealing()))


@pytest.mark.parametrize("change", ["unfreeze", "loss_weights", "named_optimizer"])
def test_a_model_that_is_ahead_of_its_checkpoint_goes_on_unbroken(change, tmp_path):
    def fail(model):
        raise Crash

    hook, model = after_two_epochs(VALUES[change]), two_layers()
    with pytest.raises(Crash):
        train(model, hook, after_two_epochs(fail), folder=tmp_path)
    assert same_bits(train(model, hook, folder=tmp_path), train(two_layers(), hook))


def test_a_change_at_a_cut_is_not_carried_into_the_rest_of_the_epoch(tmp_path):
    def fit(model, steps, folder=None):
        hook = after_two_epochs(VALUES["loss_weights"])
        model.fit(
            X, T, batch_size=8, max_steps=steps, callbacks=[hook], checkpoint_dir=folder, verbose=0
        )
        return model.params

    model = two_layers()
    fit(model, 7, tmp_path)
    assert same_bits(fit(model, 17, tmp_path), fit(two_layers(), 17))


def test_a_layer_that_was_frozen_again_resumes(tmp_path):
    def hook():
        def toggle(epoch, logs):
            own.model.freeze = None if epoch == 0 else "linear"

        return (own := LambdaCallback(on_epoch_end=toggle))

    crash(two_layers(run_eagerly=True), hook(), folder=tmp_path)
    resumed = train(two_layers(run_eagerly=True), hook(), folder=tmp_path)
    assert same_bits(resumed, train(two_layers(run_eagerly=True), hook()))


def test_a_hook_that_fails_after_its_change_leaves_the_run_as_before_it(tmp_path):
    def unfreeze_and_fail(model):
        model.freeze = None
        raise Crash

    unbroken = train(two_layers(), after_two_epochs(VALUES["unfreeze"]))
    with pytest.raises(Crash):
        train(two_layers(), after_two_epochs(unfreeze_and_fail), folder=tmp_path)
    resumed = train(two_layers(), after_two_epochs(VALUES["unfreeze"]), folder=tmp_path)
    assert same_bits(resumed, unbroken)


def test_one_member_of_an_ensemble_stays_changed(tmp_path):
    def fit(*hooks, folder=None):
        many = adapters.Ensemble(lambda seed: two_layers(seed=seed), seed=[0, 1])
        hook = after_two_epochs(lambda many: many[1].compile(loss_weights=[3.0, 0.5]))
        many.fit(
            X, T, batch_size=8, epochs=5, callbacks=[hook, *hooks], checkpoint_dir=folder, verbose=0
        )
        return [member.params for member in many]

    with pytest.raises(Crash):
        fit(CrashAt(3, 2), folder=tmp_path)
    assert same_bits(fit(folder=tmp_path), fit())


def test_members_that_began_alike_resume_after_all_froze_a_layer(tmp_path):
    def build(rate):
        net = nn.Sequential(nn.Linear(3), nn.Linear(1))
        return adapters.Model(net, "mse", optimizer=optax.sgd(rate), ema=0.5)

    def fit(*hooks, folder=None):
        many = adapters.Ensemble(build, rate=[0.01, 0.03])
        hook = after_two_epochs(lambda many: [setattr(one, "freeze", "linear") for one in many])
        many.fit(
            X, T, batch_size=8, epochs=5, callbacks=[hook, *hooks], checkpoint_dir=folder, verbose=0
        )
        return [(member.params, member.ema_params) for member in many]

    with pytest.raises(Crash):
        fit(CrashAt(3, 2), folder=tmp_path)
    assert same_bits(fit(folder=tmp_path), fit())


@pytest.mark.bits
@pytest.mark.costly
def test_gradual_unfreezing_resumes_on_every_family(family, tmp_path):
    def build():
        model = classifier(family, 0.3, ema=0.9)
        model.init(X)
        model.freeze = [*by_path(model.params)][:2]
        return model

    unbroken = train(build(), after_two_epochs(VALUES["unfreeze"]), y=Y)
    crash(build(), after_two_epochs(VALUES["unfreeze"]), folder=tmp_path, y=Y)
    assert same_bits(train(build(), folder=tmp_path, y=Y), unbroken)


@pytest.mark.backend("keras")
def test_keras_layers_are_unfrozen_again_by_the_callbacks_state(tmp_path):
    import keras

    def build():
        keras.utils.set_random_seed(0)
        net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), keras.layers.Dense(1)])
        net.layers[0].trainable = False
        net.compile(keras.optimizers.Adam(0.01), "mse")
        return adapters.Model(net)

    def unfreeze(model):
        model.layers[0].trainable = True
        model.compile(optimizer=keras.optimizers.Adam(0.002), loss="mse")

    unbroken = train(build(), Remembering(unfreeze))
    crash(build(), Remembering(unfreeze), folder=tmp_path)
    with pytest.raises(ValueError, match=r"A callback changed 'optimizer'.* 'trainable'"):
        train(build(), folder=tmp_path)
    assert same_bits(train(build(), Remembering(unfreeze), folder=tmp_path), unbroken)
