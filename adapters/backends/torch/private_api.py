"""Each private name of PyTorch and Transformers that we use."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch._decomp import get_decompositions
from torch._subclasses import fake_tensor
from torch.fx.experimental import symbolic_shapes

__all__ = ["get_decompositions"]

NEEDS_VALUES = (
    symbolic_shapes.GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
sizes_from_values = symbolic_shapes.free_unbacked_symbols
LOGGERS = symbolic_shapes.__name__, fake_tensor.__name__, "torch.fx.experimental.recording"
PACK, SET_GRAD = torch._pack_padded_sequence, torch._C._set_grad_enabled


def fake_tensors(layouts: Sequence[tuple[Sequence[int], torch.dtype]]) -> list[torch.Tensor]:
    """CPU tensors of these shapes and dtypes that hold no memory."""
    with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True):
        return [torch.empty(tuple(shape), dtype=dtype, device="cpu") for shape, dtype in layouts]


def arguments_of(operation: Any) -> list[Any]:
    return operation._schema.arguments


def name_of(operation: Any) -> str:
    """The name that all overloads of an operation share."""
    if not hasattr(operation, "_schema"):
        return operation.__name__
    return operation._schema.name.removeprefix("aten::")


def conditions(tensors: Sequence[torch.Tensor]) -> list[Any]:
    """All that an export has assumed about the sizes of its inputs, as SymPy expressions."""
    env = tensors[0].fake_mode.shape_env if tensors else None
    if env is None:
        return []
    found = [guard.expr for guard in env.guards]
    found += [one.expr for some in env.deferred_runtime_asserts.values() for one in some]
    for symbol, limits in env.var_to_range.items():
        found += [symbol >= end for end in [limits.lower] if end.is_Integer]
        found += [symbol <= end for end in [limits.upper] if end.is_Integer]
    return [env.replace(one) for one in found if not sizes_from_values(one)]


def expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def version(tensor: torch.Tensor) -> int:
    """A number that grows with each write to a tensor or a view of it."""
    return tensor._version


def base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def forward_hooks(layer: torch.nn.Module) -> list[Any]:
    return [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]


def has_backward_hooks(holder: torch.nn.Module | torch.Tensor) -> bool:
    names = "_backward_hooks", "_backward_pre_hooks", "_post_accumulate_grad_hooks"
    return any(getattr(holder, name, None) for name in names)


def reset_buffers(model: Any, layer: torch.nn.Module) -> None:
    """Let a Transformers model compute the buffers of one of its layers."""
    model._init_weights(layer)


def function_of(operation: Any) -> Callable[..., Any]:
    """What a custom operation was made from."""
    return operation._init_fn


def unvalidated_distributions() -> AbstractContextManager[object]:
    """A distribution checks its arguments by a branch on their values."""
    return mock.patch.object(torch.distributions.Distribution, "_validate_args", False)
