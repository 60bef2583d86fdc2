"""LoRA as it is defined, by adding `A @ B` to each matrix."""

import jax
import jax.numpy as jnp
import numpy as np

import adapters
from adapters_tests.tools import assert_close, by_path, equations

KEY = jax.random.key(0)


def map_by_path(f, tree):
    return jax.tree.structure(tree).unflatten(f(*pair) for pair in by_path(tree).items())


def factors_of(params):
    return {path: a for path, a in by_path(params).items() if "lora_" in path}


def with_random_b(params):
    """At the start `B` is 0, which would hide any error in the gradient of `A`."""
    random = np.random.default_rng(0)

    def one(path, array):
        drawn = random.normal(0, 0.3, array.shape).astype(array.dtype)
        return jnp.asarray(drawn) if path.endswith("lora_b") else array

    return map_by_path(one, params)


def merged(own, factors, scale=1.0):
    def one(path, weight):
        if f"{path}/lora_a" not in factors:
            return weight
        change = factors[f"{path}/lora_a"] @ factors[f"{path}/lora_b"]
        if change.ndim > 3 and len(change) == 1:  # The stack is the weight's second axis.
            change = change[0].swapaxes(0, 1)
        return weight + scale * change.reshape(weight.shape)

    return map_by_path(one, own)


def check(module, x, paths, params=None, forms_matrix=False):
    """Compare values and gradients at rank 2, and return the shapes of the factors."""
    plain = adapters.adapt(module)
    _, own, states = (None, params, None) if params else plain.init(KEY)(x)
    model = adapters.Model(adapters.lora(module, paths, rank=2, alpha=3), params=own)
    model.init(x)
    tuned, adapter = with_random_b(model.params), adapters.lora(module, paths, rank=2, alpha=3)

    def ours(factors):
        out = adapter.apply(map_by_path(factors.get, tuned), states, True, KEY)(x)
        return jnp.sin(out.preds).mean()

    def defined(factors):
        return jnp.sin(plain.apply(merged(own, factors, 1.5), states, True, KEY)(x).preds).mean()

    factors = factors_of(tuned)
    step = jax.jit(jax.value_and_grad(ours)).trace(factors)
    expected = jax.jit(jax.value_and_grad(defined))(factors)
    assert_close(step.lower().compile()(factors), expected)
    assert all(np.any(grad) for grad in expected[1].values())

    sizes = {a.size for path, a in by_path(own).items() if f"{path}/lora_a" in factors}
    sizes |= {
        a.shape[-2] * factors[p[:-1] + "b"].shape[-1] for p, a in factors.items() if p[-1] == "a"
    }
    matmuls = (e for e, _ in equations(step.jaxpr) if e.primitive.name == "dot_general")
    assert any(e.outvars[0].aval.size in sizes for e in matmuls) == forms_matrix
    return {path: factor.shape for path, factor in factors.items()}
