"""Constants stay as they are, and a layer that is held twice stays one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters_tests.calling.probes import X, Y, dense, model_of
from adapters_tests.tools import ROOT, assert_close, by_path, points, same_bits
from adapters_tests.zoo import function

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

stop = jax.lax.stop_gradient
DECAY = optax.adamw(0.1, weight_decay=0.5)
START = {"w": np.ones(4, "f4"), "table": np.full(4, 2, "f4"), "spare": np.full(4, 3, "f4")}


def plain(self, x):
    return self.dense(x)


def inner_of(params):
    return {path: leaf for path, leaf in by_path(params).items() if "inner" in path}


@pytest.mark.costly
@pytest.mark.jax_only
def test_weight_decay_leaves_a_part_behind_stop_gradient_alone(family):
    module = family.custom(lambda self, x: self.dense(x) * stop(self.inner(x)), {"call": plain})
    model = model_of(module, "mse", DECAY)
    model.init(X)
    before = model.params
    model.train_on_batch(X, Y)
    assert inner_of(before) and same_bits(inner_of(model.params), inner_of(before))
    assert not same_bits(model.params, before)


def scanned(params, x):
    return jax.lax.scan(lambda h, _: (h * params["w"] + stop(params["table"]), None), x, length=2)[
        0
    ]


def straight(params, x):
    return (x * params["w"] + stop(params["table"])) * params["w"] + stop(params["table"])


@pytest.mark.parametrize(
    ("f", "options"),
    [
        (scanned, {}),
        (jax.jit(straight), {"remat": True}),
        (straight, {"accumulate_steps": 4}),
        (straight, {"run_eagerly": True}),
    ],
)
def test_all_but_the_constant_move_as_in_a_hand_written_loop(f, options):
    model = model_of(f, ["mse", adapters.losses.L2(weight=0.1)], DECAY, params=START, **options)
    model.fit(X, Y, epochs=2, verbose=0)

    def loss(part):
        penalty = 0.1 * sum((leaf**2).sum() for leaf in part.values())
        return ((straight(START | part, X) - Y) ** 2).mean() + penalty

    part = {name: START[name] for name in ("w", "spare")}
    state = DECAY.init(part)
    for _ in range(2):
        updates, state = DECAY.update(jax.grad(loss)(part), state, part)
        part = optax.apply_updates(part, updates)
    assert_close(model.params, START | part)
    assert same_bits(model.params["table"], START["table"])


def test_a_stopped_weight_still_learns_from_the_loss_or_a_subclass():
    class Averaging(adapters.Trainer):
        def apply_gradients(self, state, grads):
            state = super().apply_gradients(state, grads)
            return state.replace(params=state.params | {"table": state.params["table"] / 2})

    pulled = model_of(straight, ["mse", lambda params: (params["table"] ** 2).sum()], params=START)
    halved = model_of(straight, "mse", DECAY, params=START, trainer=Averaging)
    for model, expected in ((pulled, 2 - 0.1 * 4), (halved, 1)):
        model.train_on_batch(X, Y)
        assert_close(model.params["table"], np.full(4, expected))


def test_a_gradient_that_only_a_custom_rule_gives_counts():
    spike = jax.custom_vjp(lambda w: (w > 0).astype(w.dtype))
    spike.defvjp(lambda w: (spike(w), None), lambda _, g: (jnp.where(g > 0, 1.0, -1.0),))
    model = model_of(lambda params, x: params["w"] * x + spike(params["table"]), params=START)
    model.train_on_batch(X)
    assert_close(model.params["table"], START["table"] - 0.1)


def test_the_weights_of_other_methods_do_not_decay():
    module = function.custom(lambda self, x: self.inner(x), {"call": plain}, encode=plain)
    model = model_of(module, "mse", DECAY, method="encode")
    before = model.params
    model.train_on_batch(X, Y)
    assert same_bits(inner_of(model.params), inner_of(before))


def two_steps_by_hand(kernel, bias, optimizer):
    def loss(weights):
        return (((X @ weights[0] + weights[1]) @ weights[0] + weights[1] - Y) ** 2).mean()

    weights = jnp.asarray(kernel), jnp.asarray(bias)
    state = optimizer.init(weights)
    for _ in range(2):
        updates, state = optimizer.update(jax.grad(loss)(weights), state, weights)
        weights = optax.apply_updates(weights, updates)
    return (X @ weights[0] + weights[1]) @ weights[0] + weights[1]


@pytest.mark.costly
def test_a_module_given_twice_to_a_chain_trains_as_one(family):
    module, optimizer = (
        family.custom(plain),
        optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1)),
    )
    model = model_of(adapters.chain(first=module, second=module), "mse", optimizer)
    model.init(X)
    bias = dense(model, np.zeros(4))
    expected = two_steps_by_hand(dense(model, np.eye(4)) - bias, bias, optimizer)
    model.fit(X, Y, epochs=2, verbose=0)
    assert_close(model.predict(X), expected)
    assert same_bits(model.params["first"], model.params["second"])


def test_a_copy_that_is_frozen_or_loaded_with_other_values_goes_its_own_way(tmp_path):
    one, other = function.custom(plain), function.custom(plain)
    frozen = model_of(adapters.chain(first=one, second=one), "mse", freeze="first")
    frozen.train_on_batch(X, Y)
    assert same_bits(frozen.params["first"], adapters.Model(one).params)

    apart = model_of(adapters.chain(first=one, second=other), "mse")
    apart.train_on_batch(X, Y)
    apart.save(tmp_path / "apart")
    loaded = model_of(adapters.chain(first=one, second=one), "mse")
    loaded.load(tmp_path / "apart")
    for model in (apart, loaded):
        model.train_on_batch(X, Y)
    assert_close(loaded.params, apart.params)


def test_a_stage_used_twice_has_one_set_of_statistics():
    norm, (x, _) = adapters.nn.BatchNorm(), points(8)

    class Twice(adapters.Module):
        def call(self, x):
            return norm(norm(x))

    twice, chained = model_of(Twice()), model_of(adapters.chain(first=norm, second=norm))
    for model in (twice, chained):
        model.train_on_batch(x)
    assert_close(chained.states, [twice.states] * 2)


def test_two_methods_of_one_module_share_its_weights():
    module = function.custom(plain, encode=plain, decode=plain)
    model = model_of(adapters.chain(down=module.encode, up=module.decode), "mse")
    model.fit(X, Y, epochs=2, verbose=0)
    assert_close(
        model.predict(X), two_steps_by_hand(module.dense.kernel, module.dense.bias, optax.sgd(0.1))
    )


def test_a_save_of_the_first_format_with_optimizer_state_for_a_constant_opens():
    model = model_of(straight, "mse", DECAY, params=START)
    model.load(ROOT / "adapters_tests" / "fixtures" / "v1-constant.safetensors")
    before = model.params
    assert_close(before["table"], START["table"] * (1 - 0.1 * 0.5))
    model.train_on_batch(X, Y)
    assert model.step == 2 and same_bits(model.params["table"], before["table"])
