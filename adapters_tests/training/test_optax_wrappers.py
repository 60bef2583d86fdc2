"""Optax's wrappers get the loss, and masks that were made from a framework's own tree."""

import jax
import numpy as np
import optax
import pytest

import adapters
from adapters_tests.tools import assert_close, by_path, linear, points

X, _ = points(8)


def every_second():
    return optax.MultiSteps(optax.polyak_sgd(), 2)


@pytest.mark.parametrize(
    "optimizer",
    [
        every_second(),
        every_second().gradient_transformation(),
        optax.chain(optax.identity(), optax.apply_if_finite(every_second(), 3)),
        optax.partition({"all": optax.masked(every_second(), True)}, {"w": "all"}),
    ],
    ids=["alone", "as a transformation", "chain", "partition"],
)
def test_multi_steps_gets_the_loss(optimizer):
    params, own = {"w": np.ones(4, "f4")}, every_second()
    state = own.init(params)
    for x in np.split(X, 2):
        value, grads = jax.value_and_grad(lambda p, x=x: ((x @ p["w"]) ** 2).mean())(params)
        change, state = own.update(grads, state, params, value=value)
    model = linear(optimizer=optimizer)
    model.fit(X, np.zeros(8), batch_size=4, shuffle=False, verbose=0)
    assert_close(model.params, optax.apply_updates(params, change))


def is_matrix(tree):
    return jax.tree.map(lambda leaf: np.ndim(leaf) > 1, tree)


def labelled(mask):
    labels = jax.tree.map(lambda decays: "decay" if decays else "keep", mask)
    halving = optax.adamw(0.5, weight_decay=1.0)
    return optax.partition({"decay": halving, "keep": optax.set_to_zero()}, labels)


HALVING = {
    "mask": lambda mask: optax.adamw(0.5, weight_decay=1.0, mask=mask),
    "labels": labelled,
    "wrapped": lambda mask: optax.MultiSteps(
        optax.inject_hyperparams(optax.adamw, "mask")(0.5, weight_decay=1.0, mask=mask), 1
    ),
}


def assert_only_matrices_decay(module, mask, how, **options):
    model = adapters.Model(module, lambda y_pred: 0 * y_pred, None, HALVING[how](mask), **options)
    model.init(X)
    model.params = jax.tree.map(np.ones_like, model.params)
    model.train_on_batch(X)
    frozen = options.get("freeze", "no such path")
    has_factors = any("lora" in path for path in by_path(model.params))
    for path, leaf in by_path(model.params).items():
        decays = "lora" in path if has_factors else leaf.ndim > 1 and not path.startswith(frozen)
        assert (leaf == (0.5 if decays else 1)).all(), path


@pytest.mark.backend("nnx")
@pytest.mark.parametrize("how", HALVING)
def test_a_mask_from_nnx_state(how):
    from flax import nnx

    net = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.Linear(4, 2, rngs=nnx.Rngs(1)))
    mask = is_matrix(nnx.state(net, nnx.Param))
    assert_only_matrices_decay(net, mask, how, freeze="layers/0")
    assert_only_matrices_decay(adapters.lora(net, "*", train="*/bias"), mask, how)


@pytest.mark.backend("equinox")
@pytest.mark.parametrize("how", HALVING)
def test_a_mask_from_an_equinox_module(how):
    import equinox as eqx

    net = eqx.nn.MLP(4, 2, 4, 1, key=jax.random.key(0))
    assert_only_matrices_decay(net, is_matrix(net), how, freeze="layers/0")
    mask = is_matrix(eqx.filter(net, eqx.is_array))
    assert_only_matrices_decay(adapters.lora(net, "*", train="*/bias"), mask, how)


@pytest.mark.backend("linen")
def test_a_mask_from_linen_variables():
    from flax import core, linen

    net = linen.Sequential([linen.Dense(4), linen.Dense(2)])
    mask = is_matrix(jax.eval_shape(net.init, jax.random.key(0), X))
    assert_only_matrices_decay(net, core.freeze(mask), "labels", freeze="layers_0")
    assert_only_matrices_decay(adapters.lora(net, "*", train="*/bias"), mask["params"], "mask")
    assert_only_matrices_decay(adapters.chain(net=net), mask, "mask")


def test_a_mask_that_lacks_a_path_is_refused():
    model = linear(optimizer=HALVING["mask"]({"v": True}))
    with pytest.raises(ValueError, match=r"no entry for 'w', only for 'v'.*model.params"):
        model.train_on_batch(X, np.zeros(8))
