"""Modules that are only shapes."""

import jax
import jax.numpy as jnp
import pytest

import adapters
from adapters_tests.tools import assert_close, by_path, points, same_bits
from adapters_tests.zoo import function

X, Y = points(16)


def abstract(family):
    """The arguments of a `Model` that has only the shapes of the family's classifier."""
    name = family.__name__.rpartition(".")[2]
    if name in ("nnx", "equinox"):
        from_shapes = family.nnx.eval_shape if name == "nnx" else family.eqx.filter_eval_shape
        return {"module": from_shapes(family.classifier)}
    _, params, states = jax.eval_shape(
        adapters.adapt(family.classifier()).init(jax.random.key(0)), X
    )
    return {"module": family.classifier(), "params": params, "states": states}


def test_an_abstract_module_takes_weights_and_refuses_to_run_without(family):
    source = adapters.Model(family.classifier(), seed=3)
    expected, arrays = source.predict(X), by_path(source.params) | by_path(source.states)
    model, (first, array) = adapters.Model(**abstract(family)), arrays.popitem()
    assert model.load_weights(arrays, strict=False).missing == [first]
    with pytest.raises(ValueError, match=f"only the shapes of '{first}', .*load_weights"):
        model.predict(X)
    model.load_weights({first: array}, strict=False)
    assert same_bits(model.predict(X), expected)


def test_a_base_loads_under_lora_by_its_own_paths_before_or_after_building():
    w = jnp.asarray(X[:4, :3])
    shapes = jax.eval_shape(lambda: {"w": w})
    model = adapters.Model(adapters.lora(function.linear, "w"), params=shapes)
    for given in (w, 2 * w):
        assert model.load_weights({"w": given}) == (["w"], [], [])
        assert_close(model.predict(X), X @ given)
        assert model.params["w"] is given


def test_a_save_with_an_average_fills_an_abstract_module_only_if_it_is_whole(tmp_path):
    source = adapters.Model(function.linear, params={"w": X[0]}, ema=0.5)
    source.init(X)
    source.save(tmp_path / "f")
    shapes = jax.eval_shape(lambda: {"w": X[0], "new": X[0]})
    with pytest.raises(ValueError, match="only the shapes of 'new'"):
        adapters.Model(function.linear, params=shapes, ema=0.5).load_weights(
            tmp_path / "f", strict=False
        )
    model = adapters.Model(function.linear, params={"w": shapes["w"]}, ema=0.5)
    model.load_weights(tmp_path / "f")
    assert same_bits(model.ema_params, {"w": X[0]})


def test_an_abstract_stage_loads_before_the_others_are_built():
    body = adapters.Model(function.custom(lambda self, x: self.dense(x)))
    shapes = jax.eval_shape(body.to_module)
    module = adapters.chain(body=shapes, head=function.classifier())
    with pytest.raises(ValueError, match="only the shapes of 'body/dense/"):
        adapters.Trainer(module).init(jax.random.key(0), X)
    with pytest.raises(ValueError, match="only the shapes of 'body/dense/"):
        (model := adapters.Model(module)).init(X)
    model.load_weights({"body": body.params})
    model.init(X)
    assert same_bits(model.params["body"], body.params)
