"""What `torch.export` would drop in silence, kept in the graph or refused as the module runs."""

import contextlib
import dataclasses
import numbers
import pickle
import random
import threading
from collections.abc import Callable, Collection, Container, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from adapters.backends.torch import custom_functions, private_api
from adapters.backends.torch.refusals import Unsupported
from adapters.backends.torch.tensors import attributes


@torch.library.custom_op("adapters::recurrent", mutates_args=())
def recurrent(
    kind: str,
    x: Tensor,
    first: list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    rate: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    """This is only ever traced. PyTorch finds the shapes of its own by running each step."""
    width = first[0].shape[-1] * (1 + bidirectional)
    return [x.new_empty(*x.shape[:2], width), *(x.new_empty(part.shape) for part in first)]


recurrent.register_fake(private_api.function_of(recurrent))

_RECURRENT = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu
_COPIES = torch.tensor, Tensor.new_tensor
_DETACHES = torch.detach, Tensor.detach, Tensor.data.__get__
_SETS_GRAD = Tensor.requires_grad_, Tensor.requires_grad.__set__
_AUTOGRAD = (
    *(torch.autograd.grad, torch.autograd.backward, Tensor.backward, Tensor.register_hook),
    Tensor.detach_,
)
_BELOW, _ABOVE = (torch.lt, Tensor.lt, Tensor.__lt__), (torch.ge, Tensor.ge, Tensor.__ge__)
_AS_BUFFER = "Register it as a buffer if it is state, or else compute the new value out of place."


class Watch(TorchFunctionMode):
    """Sees each call that a module makes into PyTorch.

    It keeps one thing true: wherever PyTorch passes no gradient, the graph has a `detach`.

    Args:
        constants: The module's tensors that are neither parameters nor buffers.
        originals: The weights of the user's own objects, which are not those of our copy.

    Attributes:
        calls: The functions that were called, in order.
        read: The `id` of each of their arguments.
    """

    def __init__(self, constants: Collection[Tensor], originals: Container[Tensor]) -> None:
        super().__init__()
        self.calls: list[Any] = []
        self.read: set[int] = set()
        self._originals, self._thread = originals, threading.get_ident()
        self._constants = {id(tensor) for tensor in constants}
        self._detached: dict[int, Tensor] = {}
        self._uniform: Tensor | None = None
        self._has_gradient = True  # As Python has last set it.

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        usual = np.random.default_rng

        def default_rng(seed: Any = None) -> Any:
            if seed is None and threading.get_ident() == self._thread:
                np.random.random()  # So that this shows as any other use of NumPy's randomness.
            return usual(seed)

        patched = mock.patch.object(np.random, "default_rng", default_rng)
        functions = custom_functions.intercepted(self._run_function)
        with patched, functions, private_api.unvalidated_distributions(), torch.enable_grad(), self:
            yield

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls.append(f)
        name, kwargs = getattr(f, "__name__", ""), kwargs or {}
        if f is private_api.SET_GRAD:
            self._has_gradient = args[0]
        if f == Tensor.data.__set__:
            f, name, args = Tensor.copy_, "copy_", (self._detach(args[0]), self._detach(args[1]))
        is_write = name in ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
        is_write |= name.endswith("_") and name[0] != "_" and name != "requires_grad_"
        is_write |= kwargs.get("inplace", False)
        self._check(f, args, kwargs, args[0] if is_write and args else kwargs.get("out"))
        if f in _SETS_GRAD and args[0].requires_grad:
            if not [True, *args[1:], *kwargs.values()][-1]:
                fix = "Do that before you wrap it, or use detach()."
                raise Unsupported("turns requires_grad off as it runs", fix)
            return args[0]  # Here inputs have a gradient already, and are no leaves.
        if f in _DETACHES:
            return self._detach(args[0])
        if f in _COPIES or not (torch.is_grad_enabled() or (name == "__get__" and _is_fact(f))):
            args, kwargs = jax.tree.map(self._detach, (args, kwargs))
        if f in _RECURRENT:
            first = args[1] if f is torch.lstm else [args[1]]
            return tuple(recurrent(name, args[0], list(first), *args[2:]))
        # LayerDrop compares a random number with its rate, even if that is 0.
        if f in (*_BELOW, *_ABOVE) and args[0] is self._uniform and _is_zero(args[1]):
            return f in _ABOVE
        result = f(*args, **kwargs)
        if f is torch.rand and not result.ndim:
            self._uniform = result
        return result

    def _detach(self, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.requires_grad):
            return value
        detached = value.detach()
        self._detached[id(detached)] = detached
        return detached

    def _check(self, f: Any, args: Any, kwargs: Any, written: Any) -> None:
        if f is private_api.PACK:
            raise Unsupported("packs sequences, whose shape depends on their lengths")
        if f in _AUTOGRAD:
            fix = "For a gradient of your own, write a torch.autograd.Function."
            raise Unsupported(f"calls {f.__name__}, which works on PyTorch's own tape", fix)
        for one in jax.tree.leaves((args, kwargs)):
            self.read.add(id(one))
            is_learnt = type(one) is torch.nn.Parameter and torch.is_grad_enabled()
            if (is_learnt and one.requires_grad) or (
                torch.is_tensor(one) and one in self._originals
            ):
                raise Unsupported(
                    "reads a weight that it does not hold as its own, which would never change",
                    "Keep its layer in an attribute, an nn.ModuleList or an nn.ModuleDict.",
                )
        for one in jax.tree.leaves(written):
            if isinstance(one, Tensor):
                is_hidden = id(base := private_api.base(one)) in self._detached
                if is_hidden or (one.requires_grad and not torch.is_grad_enabled()):
                    what = "writes to a parameter or an activation behind the gradient's back"
                    raise Unsupported(what, _AS_BUFFER)
                if id(base) in self._constants:
                    raise Unsupported("writes to a tensor that is no buffer", _AS_BUFFER)

    def _run_function(self, function: Any, forward: Callable[..., Any], *args: Any) -> Any:
        """Stands in for a custom function's `forward`, which PyTorch calls with no gradient."""
        has_gradient = self._has_gradient and not torch.is_inference_mode_enabled()
        if threading.get_ident() != self._thread or not has_gradient:
            return forward(*args)
        try:
            with torch.enable_grad():
                return custom_functions.with_backward(function, forward, args, self._detach)
        finally:
            self._has_gradient = True


def _is_fact(getter: Any) -> bool:
    return getter.__self__.__name__ not in ("T", "mT", "H", "mH", "real", "imag")


def _is_zero(value: Any) -> bool:
    return isinstance(value, numbers.Real) and value == 0


RANDOMNESS = "<randomness>"
_CHANGED_IN_PLACE = np.ndarray, np.random.Generator, np.random.RandomState, random.Random


def python_state(module: torch.nn.Module) -> dict[str, Any]:
    """By path, all that a call could change outside the module's buffers, in a form to compare."""
    found: dict[str, Any] = {RANDOMNESS: pickle.dumps((random.getstate(), np.random.get_state()))}
    for path, value in attributes(module):
        if isinstance(value, numbers.Number):
            found[path] = value if value == value else None
        elif isinstance(value, _CHANGED_IN_PLACE):
            found[path] = pickle.dumps(value)
        elif isinstance(value, Tensor):
            found[path] = Held(id(value), value)
    return found


@dataclasses.dataclass
class Held:
    """A tensor, compared by identity. It is kept alive so that no other gets its `id`."""

    id: int
    tensor: Tensor = dataclasses.field(compare=False)


def changes(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """The paths at which one `python_state` differs from an earlier one."""
    return [path for path in after if before.get(path) != after[path]]
