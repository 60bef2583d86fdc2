"""A CPU that passes for a GPU with cuDNN. JAX's own checks of dtypes and shapes stay in place."""

import importlib
import inspect

import jax
import jax.numpy as jnp

from adapters._wrappers import attention

FUSED = importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")


def detected(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(FUSED, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(FUSED, "check_compute_capability", lambda least: True)
    monkeypatch.setattr(attention, "cudnn_works", attention.cudnn_works.__wrapped__)


def simulated(monkeypatch, error=0):
    """Put plain attention in the place of the kernel. Returns the operands of each call."""
    calls, signature = [], inspect.signature(FUSED._dot_product_attention)  # noqa: SLF001

    def kernel(query, key, value, bias, *rest):
        given = signature.bind(query, key, value, bias, *rest).arguments
        scale, mask_type = given["scale"], given["mask_type"]
        calls.append(jax.ShapeDtypeStruct(query.shape, query.dtype))
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type="f4") * scale
        scores += bias if bias.size else 0
        if mask_type == FUSED.MaskType.CAUSAL:
            scores = jnp.where(jnp.tri(*scores.shape[2:], dtype=bool), scores, -jnp.inf)
        weights = jax.nn.softmax(scores).astype(value.dtype)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, value) + error

    detected(monkeypatch)
    monkeypatch.setattr(FUSED, "_dot_product_attention", kernel)
    return calls
