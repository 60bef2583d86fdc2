"""Between PyTorch's tensors and JAX's arrays, and copies of modules with other tensors."""

import copy
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from adapters._core.paths import join, parts_of
from adapters.backends.torch import private_api

INTERNALS = frozenset(vars(torch.nn.Module()))
_DEPTH = 3


def _numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(str(dtype).removeprefix("torch."))


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(_numpy_dtype(dtype))


def torch_dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """The values of a tensor, which may share its memory. NumPy lacks bfloat16, so bytes travel."""
    flat = tensor.detach().cpu().resolve_conj().contiguous().reshape(-1)
    return flat.view(torch.uint8).numpy().view(_numpy_dtype(tensor.dtype)).reshape(tensor.shape)


def to_jax(tensor: torch.Tensor) -> Any:
    """A copy, or for a tensor on the meta device its shape."""
    if tensor.is_meta:
        return jax.ShapeDtypeStruct(tuple(tensor.shape), jax_dtype(tensor.dtype))
    with jax.ensure_compile_time_eval():
        # On a CPU, JAX takes over the clone's memory and makes no further copy.
        return jax.device_put(to_numpy(tensor.detach().to("cpu", copy=True))).block_until_ready()


def to_torch(array: Any) -> torch.Tensor:
    tensor = torch.empty(array.shape, dtype=torch_dtype(array.dtype), device="cpu")
    to_numpy(tensor)[...] = array
    return tensor


def path_of(name: str) -> str:
    return name.replace(".", "/")


def weights_of(module: torch.nn.Module, every_name: bool = False) -> tuple[dict[str, Any], ...]:
    """The parameters and the buffers, by path. One that is shared comes under its first name."""
    both = module.named_parameters, module.named_buffers
    return tuple({path_of(n): t for n, t in f(remove_duplicate=not every_name)} for f in both)


def layers_of(module: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    return [(path_of(name), layer) for name, layer in module.named_modules()]


def attributes(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """What the layers hold beside their weights and each other, some levels deep, by path."""
    seen: set[int] = set()

    def within(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
        yield path, value
        is_opaque = isinstance(value, torch.Tensor | types.ModuleType) or callable(value)
        if depth and not is_opaque and id(value) not in seen:
            seen.add(id(value))
            for name, part in parts_of(value):
                yield from within(join(path, name), part, depth - 1)

    for place, layer in layers_of(module):
        for name in vars(layer).keys() - INTERNALS:
            yield from within(join(place, name), vars(layer)[name], _DEPTH)


def copy_with(module: torch.nn.Module, tensors: Mapping[int, Any]) -> tuple[Any, list[Any]]:
    """A deep copy that has these `tensors` in place of those with their ids, and all its tensors.

    A lambda or a hook that closes over a layer is made to close over that layer's copy.
    """
    memo, held = dict(tensors), [value for _, value in attributes(module)]
    held += [hook for layer in module.modules() for hook in private_api.forward_hooks(layer)]
    closures = {id(f): f for f in held if isinstance(f, types.FunctionType) and f.__closure__}
    for key, f in closures.items():
        cells = tuple(types.CellType() for _ in f.__closure__ or ())
        memo[key] = types.FunctionType(f.__code__, f.__globals__, f.__name__, f.__defaults__, cells)
        memo[key].__kwdefaults__, memo[key].__dict__ = f.__kwdefaults__, vars(f)
    for value in held:  # PyTorch cannot copy a tensor that an earlier call has left behind.
        is_other = isinstance(value, torch.Tensor) and id(value) not in memo
        if is_other and not (value.is_leaf and (value.is_cpu or value.is_meta)):
            memo[id(value)] = value.detach() if value.is_meta else value.detach().cpu()
    new = copy.deepcopy(module, memo)
    for key, f in closures.items():
        for cell, old in zip(memo[key].__closure__, f.__closure__ or (), strict=True):
            cell.cell_contents = memo.get(id(old.cell_contents), old.cell_contents)
    return new, [value for value in memo.values() if isinstance(value, torch.Tensor)]
