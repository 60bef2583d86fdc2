"""What our own adapters share."""

import copy
import dataclasses
import functools
import inspect
from abc import abstractmethod
from collections.abc import Callable, Collection
from typing import Any, NoReturn, Self, TypeVar

import jax

from adapters._core.added import collect, pass_on
from adapters._core.calling import Calling, Modes
from adapters._core.contract import Adapter, Call, LayerOutputs, OutputStates
from adapters._core.errors import listing, suggestion
from adapters._core.flags import from_framework
from adapters._core.injection import Injector, Request
from adapters._core.paths import join
from adapters._core.statistics import outer_layers, statistics_by_layer
from adapters._core.trees import Params, PyTree, States
from adapters.backends import _axes
from adapters.backends._caches import with_any_rows

T = TypeVar("T")


class Backend(Adapter):
    """An adapter that follows a `Calling`, and is handed each call as a `Request`."""

    _holds_weights = True
    """Whether a call builds an object with the weights in it, which a loss can be lent."""

    def __init__(self, label: str) -> None:
        self._label, self._calling = label, Calling()
        self._axis_names: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle leaves out each cached property, which may hold local functions."""

        def is_cached(name: str) -> bool:
            return isinstance(getattr(type(self), name, None), functools.cached_property)

        return {name: value for name, value in vars(self).items() if not is_cached(name)}

    def __repr__(self) -> str:
        return self._label

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def init(self, rng: jax.Array) -> Call:
        return self._of_inputs(self._init, Request((), {}, False, rng, initializing=True))

    def apply(self, params: Params, states: States, training: bool, rng: jax.Array) -> Call:
        self._calling.seen.takes_mode |= (
            "" in self._modes(False).trusted and not self._calling.place
        )
        held = self._held_layers(params, states) if training else frozenset()
        training = not self._calling.in_inference("") and training and "" not in held

        def run(states: States, request: Request) -> OutputStates:
            return self._apply(params, states, request)

        resized = functools.partial(with_any_rows, run, self._init, self._calling.allow, states)
        return self._of_inputs(resized, Request((), {}, training, rng, held=held))

    def layer_outputs(self, params: Params, states: States) -> Callable[..., LayerOutputs]:
        request = Request((), {}, False, jax.random.key(0))
        return self._of_inputs(functools.partial(self._layer_outputs, params, states), request)

    def input_signature(self) -> inspect.Signature:
        return self._injector.inputs()

    def with_method(self, name: str) -> Self:
        return self._with_calling(method=name)

    @abstractmethod
    def _forward(self) -> Callable[..., Any]:
        """The function or method whose signature says what a call takes."""

    @abstractmethod
    def _init(self, request: Request) -> OutputStates: ...

    @abstractmethod
    def _apply(self, params: Params, states: States, request: Request) -> OutputStates: ...

    def _layer_outputs(self, params: Params, states: States, request: Request) -> LayerOutputs:
        return {}

    @functools.cached_property
    def _injector(self) -> Injector:
        return Injector(self._forward(), self._label, self._calling)

    def _get_calling(self) -> Calling:
        return self._calling

    def _lends_itself(self) -> bool:
        return self._holds_weights

    def _with_calling(self, **changes: Any) -> Self:
        other = copy.copy(self)
        other._calling = dataclasses.replace(self._calling, **changes)
        if changes.keys() - {"frozen", "held"}:
            vars(other).pop("_injector", None)
        other.input_signature()  # A method that does not exist is reported now.
        return other

    def _method_of(self, module: Any) -> Callable[..., Any]:
        """The forward pass of a module, or of a copy of it."""
        name, borrower = self._calling.method, self._calling.borrower
        if borrower is not None:
            return _borrower_as_forward(module, borrower)
        if callable(method := module if name is None else getattr(module, name, None)):
            return method
        own = [cls for cls in type(module).__mro__ if not from_framework(cls)]
        methods = [n for cls in own for n, m in vars(cls).items() if callable(m) and n[0] != "_"]
        if name is not None:
            raise ValueError(
                f"{self._label} has no method {name!r}.{suggestion(name, methods)} "
                f"Its methods are: {listing(methods)}."
            )

        def refuse(*args: PyTree, **kwargs: PyTree) -> NoReturn:
            raise TypeError(
                f"{self._label} cannot be called. Give it a __call__(self, x) method, or choose "
                f"one with Model(..., method=...). Its methods are: {listing(methods)}."
            )

        return refuse if self._calling.for_losses else refuse()

    def _bound_method(self, module: Any) -> Callable[..., Any]:
        """The forward pass as a method. Some modules show their constructor's signature."""
        method: Any = self._method_of(module)
        return method if inspect.isroutine(method) else method.__call__

    def _held_layers(self, params: Params, states: States) -> frozenset[str]:
        """The layers whose statistics are frozen. One that holds others may also have dropout."""
        calling = self._calling
        if calling.frozen is None or not (found := statistics_by_layer(states, self.layer_path)):
            return frozenset()
        modes, is_held = Modes(calling, True, params), calling.held or (lambda path: False)
        return frozenset(
            layer
            for layer in found.keys() - outer_layers(params, states, self.layer_path)
            if modes.is_frozen(layer) or any(is_held(join(calling.place, p)) for p in found[layer])
        )

    def _modes(self, training: bool, params: Params = None, held: Collection[str] = ()) -> Modes:
        """The modes of one call. A forward pass that takes the mode is left to pass it on."""
        modes, own = Modes(self._calling, training, params, held), self._injector
        if any(self._calling.flag(name, True) is not None for name in (*own.named, *own.bound)):
            modes.trusted.add("")
        return modes

    def _of_inputs(self, run: Callable[[Request], T], request: Request) -> Callable[..., T]:
        """`run` as a function of the inputs. If it meets an unbound axis name, that is bound."""

        def call(*args: PyTree, **kwargs: PyTree) -> T:
            while True:
                try:
                    with collect() as added:
                        result = self._over_axes(run, request._replace(args=args, kwargs=kwargs))
                except NameError as error:
                    if (name := _axes.unbound_name(error)) is None or name in self._axis_names:
                        raise
                    self._axis_names.add(name)
                else:
                    pass_on(added)
                    return result

        return call

    def _over_axes(self, run: Callable[[Request], T], request: Request) -> T:
        return _axes.on_one_replica(self._axis_names, lambda: run(request))


def _borrower_as_forward(module: Any, borrower: Callable[[dict[str, Any]], T]) -> Callable[..., T]:
    """A forward pass that gives a loss the module, and NNX's `rngs` or Equinox's `states`."""

    def lend(*, rngs: Any = None, states: Any = None) -> T:
        own = {"module": module, "rngs": rngs, "states": states}
        return borrower({name: value for name, value in own.items() if value is not None})

    return lend
