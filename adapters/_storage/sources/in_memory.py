"""Weights that are in memory already: a dict or any other pytree, of any library's arrays."""

import numbers
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.paths import PyTree, join, names_of, require_shallow
from adapters._core.registry import loaded_type
from adapters._core.text import quoted
from adapters._core.trees import Array, is_array
from adapters._storage import buffers
from adapters._storage.buffers import Claim


class InMemory:
    """The arrays of a pytree by path. Its other leaves, such as functions, are passed over."""

    def __init__(self, tree: PyTree) -> None:
        self.label = f"the given {type(tree).__name__}"
        require_shallow(weights=tree)
        self._arrays: dict[str, Any] = {}
        for path, array in _arrays_in(tree):
            if path in self._arrays:
                raise ValueError(
                    f"Two arrays in {self.label} have the path {quoted(path)}. "
                    "Give one of them another key."
                )
            self._arrays[path or "params"] = array
        if not self._arrays and not isinstance(tree, Mapping):
            raise TypeError(
                f"load_weights takes a path, or a dict or other pytree of arrays, and {self.label} "
                f"holds no arrays. {_how_to_get_arrays(tree)}".rstrip()
            )
        self.shapes = {path: _claim(array) for path, array in self._arrays.items()}

    def read(self, name: str) -> Array:
        """A JAX array as it is. Others are copied, since their owner may yet change them."""
        array = self._arrays[name]
        if isinstance(array, jax.Array):
            return array
        if _is_tensor(array):
            array = _from_torch(array, self.shapes[name].dtype)
        return array if array.dtype.hasobject else buffers.copied(array)


def _arrays_in(tree: PyTree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Mappings are walked here, since JAX would sort some and take others for leaves."""
    if isinstance(tree, Mapping):
        for key, value in tree.items():
            # Only here is a number a weight: as a module's attribute, it is a setting.
            value = np.asarray(value) if isinstance(value, numbers.Number) else value
            yield from _arrays_in(value, join(prefix, key))
        return
    for keys, leaf in jax.tree.leaves_with_path(tree, lambda node: isinstance(node, Mapping)):
        path = join(prefix, *names_of(keys))
        if isinstance(leaf, Mapping):
            yield from _arrays_in(leaf, path)
        elif is_array(leaf) or _is_tensor(leaf):
            yield path, leaf
        elif hasattr(leaf, "__array__"):
            yield path, np.asarray(leaf)


def _how_to_get_arrays(source: object) -> str:
    if hasattr(source, "state_dict"):
        return "Pass its state_dict()."
    if isinstance(source, bytes):
        return "For Flax's bytes, pass flax.serialization.msgpack_restore(data)."
    return ""


def _is_tensor(value: object) -> bool:
    return isinstance(value, loaded_type("torch.Tensor") or ())


def _claim(array: Any) -> Claim:
    if not _is_tensor(array):
        return Claim(array.shape, array.dtype)
    name = str(array.dtype).removeprefix("torch.")
    dtype = jnp.dtype(name) if hasattr(jnp, name) else buffers.opaque(str(array.dtype))
    return Claim(tuple(array.shape), dtype)


def _from_torch(tensor: Any, dtype: np.dtype) -> np.ndarray:
    """PyTorch gives NumPy no bfloat16 or 8-bit floats, so narrow dtypes cross as integers."""
    if tensor.is_quantized:
        tensor = tensor.int_repr()
    if tensor.itemsize <= 2:
        tensor = tensor.detach().view(getattr(sys.modules["torch"], f"int{8 * tensor.itemsize}"))
    return tensor.numpy(force=True).view(dtype)
