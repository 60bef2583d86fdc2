"""Merging LoRA's factors into matrices of 16 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adapters
from adapters_tests.tools import assert_close, by_path, points
from adapters_tests.tuning.merged_form import map_by_path

X, _ = points(8)
BASE = {"w": jnp.ones((4, 4), jnp.bfloat16)}


def tuned(module, size, **options):
    """Its factors add `size` to each element of each matrix."""
    model = adapters.Model(module, **options)
    model.init(X)
    values = {"lora_a": 1.0, "lora_b": size}
    model.params = map_by_path(
        lambda path, a: jnp.full_like(a, values[path[-6:]]) if "lora" in path else a, model.params
    )
    return model


def line():
    return adapters.lora(lambda params, x: x @ params["w"], "w", rank=1)


def test_a_merge_that_loses_the_change_is_refused_unless_a_dtype_is_given():
    model = tuned(line(), 1e-3, params=BASE)
    with pytest.raises(ValueError, match=r"bfloat16.*100%.*to_module\(dtype='float32'\)"):
        model.to_module()
    assert_close(model.to_module(dtype="float32")(X), X @ np.full((4, 4), 1.001))
    assert_close(model.to_module(dtype=jnp.bfloat16)(X), X @ np.ones((4, 4)))
    assert_close(model.predict(X), X @ np.full((4, 4), 1.001))


@pytest.mark.parametrize("size", [0, 0.3])
def test_a_merge_that_keeps_it_keeps_the_dtype(size):
    merged = tuned(line(), size, params=BASE).to_module().params["w"]
    assert merged.dtype == jnp.bfloat16
    assert (merged == jnp.bfloat16(1 + size)).all()


def test_the_stages_of_a_chain_merge_alike():
    model = tuned(adapters.chain(body=line(), head=jnp.tanh), 1e-3, params={"body": BASE})
    assert_close(model.to_module()(X), model.predict(X))
    with pytest.raises(ValueError, match="round away"):
        _ = model.to_module().stages
    assert_close(model.to_module(dtype="float32").stages["body"](X), X @ np.full((4, 4), 1.001))


def test_a_dtype_needs_factors():
    with pytest.raises(ValueError, match="this model has none"):
        adapters.Model(lambda params, x: x @ params["w"], params=BASE).to_module(dtype="float32")


@pytest.mark.costly
def test_every_framework_gets_the_wider_matrices(family):
    plain = adapters.Model(family.classifier())
    plain.init(X)
    narrow = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), plain.params)
    adapter = adapters.lora(family.classifier(), "*", rank=1)
    model = tuned(adapter, 1e-4, params=narrow, states=plain.states)
    merged = by_path(adapters.Model(model.to_module(dtype="float32")).params)
    for path, leaf in by_path(narrow).items():
        assert_close(merged[path].astype("f4"), leaf.astype("f4") + 1e-4 * (leaf.ndim > 1), 1e-6)
