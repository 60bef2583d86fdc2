"""A step whose gradient or state is not finite changes nothing, however the steps are run."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters import nn
from adapters._core import devices
from adapters.callbacks import LambdaCallback
from adapters_tests.tools import assert_close, classifier, points, same_bits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, _ = points(64)
Y = X[:, 0] - 2 * X[:, 1]
PLAIN = {"batch_size": 4, "shuffle": False, "verbose": 0}
BAD = 9
"""The batch with a row of zeros, where `distance` is finite and has no gradient."""
SPOILED = [np.where(np.arange(64) == 4 * BAD + 1, 0, part.T).T for part in (X, Y)]


def distance(y_true, y_pred):
    return jnp.sqrt((y_true - y_pred) ** 2)


def make(optimizer=None, **options):
    params = {"a": X[:4], "b": X[4]}
    return adapters.Model(
        lambda params, x: x @ params["a"] @ params["b"],
        distance,
        optimizer=optimizer or optax.adam(0.01),
        params=params,
        **options,
    )


def held(model):
    return model.params, model.opt_state, model.ema_params, model.step


class ByHand(adapters.Trainer):
    def train_step(self, state, batch):
        def loss(params):
            preds = self.adapter.apply(params, state.states, True, state.key())(batch.x).preds
            return distance(batch.y, preds).mean()

        value, grads = jax.value_and_grad(loss)(state.params)
        return self.apply_gradients(state, grads), {"loss": value}


class Renaming(adapters.Trainer):
    def train_step(self, state, batch):
        state, _ = super().train_step(state, batch)
        return state, {"twice": 2 * batch.y.mean()}


@pytest.fixture(params=["small", "large", "accelerator"])
def arrangement(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(devices, "_SMALL_STATE", 0)
    if request.param == "accelerator":
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


@pytest.mark.parametrize(
    "options",
    [
        {"ema": 0.9},
        {"trainer": ByHand},
        pytest.param({"trainer": Renaming}, marks=pytest.mark.costly),
        pytest.param({"run_eagerly": True}, marks=pytest.mark.costly),
        pytest.param({"accumulate_steps": 3}, marks=pytest.mark.costly),
        pytest.param({"optimizer": optax.MultiSteps(optax.sgd(0.1), 4)}, marks=pytest.mark.costly),
    ],
    ids=lambda options: str(*options),
)
def test_fit_stops_before_the_step_whose_gradient_is_not_finite(options, arrangement):
    model, expected = make(**options), make(**options)
    with pytest.raises(adapters.NonFiniteError, match=f"gradient.*batch {BAD} of the epoch"):
        model.fit(*SPOILED, epochs=2, **PLAIN)
    for batch in range(BAD):
        expected.train_on_batch(X[4 * batch :][:4], Y[4 * batch :][:4])
    assert_close(held(model), held(expected))


def test_train_on_batch_leaves_the_model_as_it_was(family):
    model, (x, y) = classifier(family, optimizer=optax.adam(0.01)), points(8)
    model.train_on_batch(x, y)
    before = held(model), model.states
    model.loss = lambda y_pred: jnp.sqrt(0 * y_pred**2)
    with pytest.raises(adapters.NonFiniteError, match="square root or norm at 0"):
        model.train_on_batch(x, y)
    assert same_bits((held(model), model.states), before)


def test_in_a_large_state_only_the_weights_with_sound_gradients_move(monkeypatch):
    monkeypatch.setattr(devices, "_SMALL_STATE", 0)
    model = make()
    model.train_on_batch(X, Y)
    before = model.params
    model.loss = ["mse", lambda params: jnp.sqrt(0 * params["a"][0, 0] ** 2)]
    with pytest.raises(adapters.NonFiniteError):
        model.train_on_batch(X, Y)
    assert same_bits(model.params["a"], before["a"])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(held(model)))


@pytest.mark.parametrize(
    "screen",
    [optax.zero_nans(), optax.stateless(lambda grads, _: jax.tree.map(jnp.nan_to_num, grads))],
)
def test_an_optimizer_that_handles_nans_gets_them(screen, arrangement):
    model, expected = make(optax.chain(screen, optax.sgd(0.01))), make(optax.sgd(0.01))
    model.fit(*SPOILED, **PLAIN)
    expected.fit(*(np.delete(part, slice(4 * BAD, 4 * BAD + 4), 0) for part in (X, Y)), **PLAIN)
    assert_close(model.params, expected.params)


def test_a_state_that_overflows_is_refused_unless_that_is_meant(arrangement):
    def trained(**options):
        net = nn.Sequential(nn.BatchNorm(), nn.Linear(1))
        return adapters.Model(net, "mae", optimizer="sgd", **options)

    x, model, expected = np.concatenate([X[:8], 1e20 * X[8:12]]), trained(), trained()
    with pytest.raises(adapters.NonFiniteError, match=r"A state.*at step 2.*nonfinite_state"):
        model.fit(x, Y[:12], **PLAIN)
    expected.fit(X[:8], Y[:8], **PLAIN)
    assert_close((model.params, model.states), (expected.params, expected.states))
    (meant := trained(allow="nonfinite_state")).fit(x, Y[:12], **PLAIN)
    assert meant.step == 3


def test_a_loop_of_your_own_sees_such_a_step_in_its_loss():
    trainer = adapters.Trainer(nn.Linear(1, use_bias=False), distance, optimizer=optax.sgd(0.1))
    batch = np.zeros((2, 4), "float32"), np.zeros((2, 1), "float32")
    state = trainer.init(jax.random.key(0), batch)
    new, logs = jax.jit(trainer.train_step)(state, batch)
    assert np.isnan(logs["loss"])
    assert same_bits(new.params, state.params)


def test_a_member_with_such_a_gradient_holds_its_weights():
    def build(offset):
        loss = ["mse", lambda params: jnp.sqrt(offset + 0 * params[0] ** 2)]
        return adapters.Model(lambda params, x: x @ params, loss, optimizer="sgd", params=X[0])

    many = adapters.Ensemble(build, offset=[0.0, 1.0])
    with pytest.warns(UserWarning, match="diverged"):
        many.fit(X, Y, **PLAIN)
    assert same_bits(many[0].params, X[0])
    assert many[1].step == 16


def test_a_loader_that_fails_just_after_such_a_step_leaves_sound_weights():
    def batches():
        yield SPOILED
        raise OSError

    model = make()
    with pytest.raises((OSError, adapters.NonFiniteError)):
        model.fit(batches, verbose=0)
    assert same_bits(model.params, make().params)


@pytest.mark.parametrize("hooks", [[], [LambdaCallback(on_train_batch_end=lambda *_: None)]])
def test_the_last_sound_state_is_saved_and_pushes_out_no_checkpoint(hooks, tmp_path):
    model, options = make(), {"checkpoint_dir": tmp_path, "checkpoint_every": 2, **PLAIN}
    with pytest.raises(adapters.NonFiniteError):
        model.fit(*SPOILED, callbacks=hooks, **options)
    steps = []
    for path in sorted(tmp_path.glob("*.safetensors")):
        (saved := make()).load(path)
        steps.append(saved.step)
    assert steps == [4, 6, 8, BAD]
    assert same_bits(held(saved), held(model))


def test_a_state_that_starts_as_nan_does_not_turn_checkpoints_off(tmp_path):
    def keeping(params, states, x):
        return adapters.OutputStates(x @ params, params, states)

    options = {"optimizer": "sgd", "params": X[0], "states": {"best": np.float32("nan")}}
    adapters.Model(keeping, "mse", **options).fit(X, Y, checkpoint_dir=tmp_path, **PLAIN)
    resumed = adapters.Model(keeping, "mse", **options)
    resumed.load(*tmp_path.glob("*.safetensors"))
    assert resumed.step == 16


@pytest.mark.parametrize("options", [{"precision": "float16"}, {"on_nonfinite": "skip"}])
@pytest.mark.parametrize("epochs", [5, 100])
def test_a_run_that_skips_every_step_raises(options, epochs):
    model = make(**options)
    with pytest.raises(adapters.NonFiniteError, match=r"skipped as not finite|a gradient"):
        model.fit(*SPOILED, batch_size=64, epochs=epochs, verbose=0)
    assert model.step <= 31
    assert same_bits(model.params, make().params)


def test_weights_that_are_not_finite_replace_no_save(tmp_path):
    model, path = make(), tmp_path / "model.safetensors"
    model.train_on_batch(X, Y)
    model.save(path)
    before = path.read_bytes()
    model.params = jax.tree.map(lambda weight: weight * np.nan, model.params)
    with pytest.raises(adapters.NonFiniteError, match="pass a new path"):
        model.save(path)
    assert path.read_bytes() == before
