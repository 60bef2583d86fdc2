"""cuDNN's fused attention under `precision=`.

It takes only 16-bit operands, and JAX and Keras look at those before any operation is traced. So no
rewrite of the trace can reach it, and the casts are put around their functions instead.
"""

import functools
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.devices import platform
from adapters._core.trees import is_float

F = TypeVar("F", bound=Callable[..., Any])

half_dtype = jax.make_user_context(None)
"""The `precision` of the module that is being traced. It is part of the keys of JAX's caches."""


def under(dtype: str, f: F) -> F:
    """`f`, with the attention in it in this dtype."""
    _cast_for_cudnn()

    def call(*args: Any, **kwargs: Any) -> Any:
        with half_dtype(dtype):
            return f(*args, **kwargs)

    return cast(F, call)


def in_half(attention: F, applies: Callable[[dict[str, Any]], bool] = lambda given: True) -> F:
    """`attention`, in 16 bits where there is a `half_dtype` and this `applies` to its arguments."""
    signature = inspect.signature(attention)

    @functools.wraps(attention)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments if half_dtype.value else {}
        if not given or given["query"].dtype.itemsize <= 2 or not applies(given):
            return attention(*args, **kwargs)
        factors = (name for name in ("query", "key", "value", "bias") if is_float(given.get(name)))
        results = attention(**given | {n: given[n].astype(half_dtype.value) for n in factors})
        return jax.tree.map(lambda result: result.astype(given["query"].dtype), results)

    return cast(F, call)


@functools.cache
def _cast_for_cudnn() -> None:
    """A module may have imported JAX's function by name, so what that calls is wrapped."""
    names = inspect.unwrap(jax.nn.dot_product_attention).__globals__
    if (name := "cudnn_dot_product_attention") in names:
        names[name] = in_half(names[name])


def suits_cudnn(query: jax.Array, key: jax.Array, value: jax.Array, is_masked: bool) -> bool:
    """Whether to choose cuDNN for a module that leaves the choice open. The heads are axis 2."""
    if not half_dtype.value or platform() != "gpu" or query.ndim != 4 or key.shape != value.shape:
        return False
    # An export must run anywhere. On a mesh, cuDNN fails unless all operands are split alike.
    is_exported = any(map(jax.export.is_symbolic_dim, (*query.shape, *key.shape)))
    if is_exported or jax.sharding.get_abstract_mesh().size > 1:
        return False
    lengths = query.shape[1], key.shape[1]
    if min(lengths) < 2 or (is_masked and any(length % 2 for length in lengths)):
        return False
    if (query.shape[0], *query.shape[2:]) != (key.shape[0], *key.shape[2:]):
        return False
    with ThreadPoolExecutor(1) as outside_the_trace:
        trial = half_dtype.value, query.shape[-1], is_masked
        return outside_the_trace.submit(cudnn_works, *trial).result()


@functools.cache
def cudnn_works(dtype: str, head_size: int, is_masked: bool) -> bool:
    """Whether this GPU and its cuDNN give the outputs and gradients of plain attention."""
    random = np.random.default_rng(0)
    *operands, weights = random.standard_normal((4, 2, 66, 2, head_size), np.float32)
    mask = random.random((2, 1, 66, 66)) < 0.7 if is_masked else None

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def run(implementation: Any, dtype: str, *operands: jax.Array) -> jax.Array:
        f = functools.partial(
            jax.nn.dot_product_attention, mask=mask, implementation=implementation
        )
        out, pull_back = jax.vjp(f, *(operand.astype(dtype) for operand in operands))
        return jnp.stack([out, *pull_back(weights.astype(dtype))]).astype(np.float32)

    try:
        fused = np.asarray(run("cudnn", dtype, *operands))
    except Exception:  # No cuDNN, an old GPU, or a head size that it lacks.
        return False
    plain = np.asarray(run("xla", "float32", *operands))
    return bool(np.linalg.norm(fused - plain) < 0.03 * np.linalg.norm(plain))
