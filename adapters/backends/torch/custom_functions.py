"""Tracing the `backward` of a custom `autograd.Function` into the graph, beside its `forward`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd import Function
from torch.utils.checkpoint import CheckpointFunction

from adapters.backends.torch import private_api


@torch.library.custom_op("adapters::cotangent", mutates_args=())
def cotangent(output: Tensor) -> Tensor:
    """Stands for the gradient that a custom function's `backward` is given."""
    return output.new_empty(output.shape)


@torch.library.custom_op("adapters::with_gradients", mutates_args=())
def with_gradients(
    outputs: list[Tensor], cotangents: list[Tensor], inputs: list[Tensor], gradients: list[Tensor]
) -> list[Tensor]:
    """The `outputs`, whose `cotangents` give these `gradients` of the `inputs`."""
    return [one.new_empty(one.shape) for one in outputs]


for _operation in (cotangent, with_gradients):  # They are only ever traced.
    _operation.register_fake(private_api.function_of(_operation))


@contextlib.contextmanager
def intercepted(around: Callable[..., Any]) -> Iterator[None]:
    """Make the `forward` of every function `around(cls, forward, *args)`, in all threads.

    `apply` may have been bound long ago, but it looks `forward` up at each call.
    """

    def patch(cls: Any) -> None:
        if not cls.__module__.startswith("torch._"):
            forward = getattr(cls.forward, "usual", cls.forward)  # Its base's is patched already.
            new: Any = functools.wraps(forward)(functools.partial(around, cls, forward))
            new.usual = forward
            stack.enter_context(mock.patch.object(cls, "forward", staticmethod(new)))

    with contextlib.ExitStack() as stack:
        for cls in _subclasses(Function):
            patch(cls)
        stack.enter_context(mock.patch.object(Function, "__init_subclass__", classmethod(patch)))
        yield


def _subclasses(cls: Any) -> list[type]:
    return [one for child in cls.__subclasses__() for one in (child, *_subclasses(child))]


def with_backward(
    function: Any, forward: Callable[..., Any], args: Sequence[Any], detach: Callable[[Any], Any]
) -> Any:
    """The result of `forward(*args)`, marked in the graph with the gradients that it is to give."""
    if function is CheckpointFunction:
        return args[1](*args[3:])
    takes_context = function.setup_context is Function.setup_context
    context = _Context(list(map(_is_learnt, args := args[takes_context:])))
    with torch.no_grad():
        result = forward(*[context] * takes_context, *args)
        if not takes_context:
            function.setup_context(context, args, result)
        results = [*result] if isinstance(result, tuple) else [result]
        places = [place for place, one in enumerate(results) if context.has_gradient(one)]
        results = list(map(detach, results))
        given = [torch.zeros_like(one) if torch.is_tensor(one) else None for one in results]
        for place in places:
            given[place] = cotangent(results[place])
        back = function.backward(context, *given) if places else ()
        pairs = zip(args, back if isinstance(back, tuple) else [back], strict=False)
        inputs = [(one, own) for one, own in pairs if _is_learnt(one) and own is not None]
        gradients = [own.sum_to_size(one.shape).to(one.dtype) for one, own in inputs]
    if inputs:
        outputs, cotangents = ([some[at] for at in places] for some in (results, given))
        new = with_gradients(outputs, cotangents, [one for one, _ in inputs], gradients)
        for place, output in zip(places, new, strict=True):
            results[place] = output
    return tuple(results) if isinstance(result, tuple) else results[0]


def _is_learnt(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


class _Context:
    """The `ctx` of a custom `autograd.Function`."""

    def __init__(self, needs_input_grad: Sequence[bool]) -> None:
        self.needs_input_grad = tuple(needs_input_grad)
        self._without: Sequence[Tensor] = ()
        self.saved_tensors: Sequence[Tensor] = ()

    def save_for_backward(self, *tensors: Tensor) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self._without = tensors

    def set_materialize_grads(self, value: bool) -> None:
        pass

    def has_gradient(self, output: Any) -> bool:
        is_float = isinstance(output, Tensor) and output.is_floating_point()
        return (
            is_float and any(self.needs_input_grad) and all(output is not t for t in self._without)
        )
