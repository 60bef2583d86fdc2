"""What our own adapters share."""

import copy
import dataclasses
import functools
import inspect
import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any, NoReturn, Self, TypeVar

import jax
import numpy as np

from adapters._core.added import collect, pass_on
from adapters._core.batch import Batch, count_rows
from adapters._core.call_config import CallConfig, Modes, from_framework
from adapters._core.contract import Adapter, Call, LayerOutputs, ModuleInfo, OutputStates
from adapters._core.errors import listing, refuse, suggestion
from adapters._core.injection import Injector, Request
from adapters._core.paths import by_path, join, replace_by_path
from adapters._core.trees import Params, PyTree, States, outer_layers, statistics_by_layer
from adapters._jaxpr.analysis import state_use

T = TypeVar("T")


def unbound_name(error: NameError) -> str | None:
    """The axis that an error complains of. JAX tells of an axis name in no other way."""
    found = re.search(r"unbound axis name: (\S+?)\.?(\s|$)", str(error))
    return found[1] if found else None


def is_bound(name: Hashable) -> bool:
    try:
        jax.lax.axis_size(name)
    except NameError:
        return False
    return True


def on_one_replica(names: Iterable[str], f: Callable[[], T]) -> T:
    """`f()`, with an axis of size 1 for each name that the caller has not bound.

    A module is always given the whole batch, even on several devices, so it is the only replica.
    """
    for name in sorted(names):
        f = f if is_bound(name) else functools.partial(_within, name, f)
    return f()


def _within(name: str, f: Callable[[], T]) -> T:
    def one() -> PyTree:
        with collect() as added:
            return f(), added

    stacked = jax.vmap(one, axis_size=1, axis_name=name)()
    result, added = jax.tree.map(lambda leaf: leaf[0], stacked)
    pass_on(added)
    return result


Apply = Callable[[States, Request], OutputStates]
Init = Callable[[Request], OutputStates]


def with_any_rows(
    apply: Apply, init: Init, allow: Collection[str], states: States, request: Request
) -> OutputStates:
    """Call a module. A state whose shape does not suit the batch is made anew for this call."""
    if states is None:
        return apply(states, request)
    old, rows = by_path(states), count_rows(Batch((request.args, request.kwargs)))
    try:
        with collect() as added:
            out = apply(states, request)
    except Exception:
        if not (fresh := _resized(init, states, request, rows)):
            raise
    else:
        # A single row does not fail: it is broadcast against the state's.
        grew = rows == 1 and any(_rows(leaf) > 1 for leaf in jax.tree.leaves(out.preds))
        reshaped = _reshaped(out.states, states)
        fresh = _resized(init, states, request, rows) if grew or reshaped else {}
        if not (fresh or reshaped):
            pass_on(added)
            return out
    given = replace_by_path(states, fresh)
    out = apply(given, request)
    unfit = fresh.keys() | _reshaped(out.states, states).keys()
    read, written = state_use(lambda states: apply(states, request), given)
    if lost := sorted(unfit & read & written):
        refuse(
            "lost_state",
            allow,
            f"The module carries {listing(lost, 4)} from batch to batch, but this batch changes "
            f"the shape {np.shape(old[lost[0]])} to {np.shape(by_path(out.states)[lost[0]])}, "
            "so it would start afresh. Give all batches one size, and create the state for it.",
        )
    return out._replace(states=replace_by_path(out.states, {path: old[path] for path in unfit}))


def _rows(array: object) -> int:
    return (*getattr(array, "shape", ()), 1)[0]


def _reshaped(new: States, old: States) -> dict[str, jax.Array]:
    shapes = {path: np.shape(leaf) for path, leaf in by_path(old).items()}
    return {p: a for p, a in by_path(new).items() if np.shape(a) != shapes.get(p, np.shape(a))}


def _resized(init: Init, states: States, request: Request, rows: int) -> dict[str, jax.Array]:
    """The starting value of each state that has a batch axis and another shape for these inputs."""
    try:
        with collect():
            made = init(Request(request.args, request.kwargs, False, request.rng, True)).states
    except Exception:  # Then the fault lies elsewhere.
        return {}
    is_lent = not (request.args or request.kwargs)
    return {p: a for p, a in _reshaped(made, states).items() if is_lent or rows in a.shape}


class Backend(Adapter):
    """An adapter that follows a `CallConfig`, and is handed each call as a `Request`."""

    _holds_weights = True
    """Whether a call builds an object with the weights in it, which a loss can be lent."""

    def __init__(self, label: str) -> None:
        self._label, self._calling = label, CallConfig()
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

    def _get_calling(self) -> CallConfig:
        return self._calling

    def _info(self) -> ModuleInfo:
        return super()._info().replace(lends_itself=self._holds_weights)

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
                    if (name := unbound_name(error)) is None or name in self._axis_names:
                        raise
                    self._axis_names.add(name)
                else:
                    pass_on(added)
                    return result

        return call

    def _over_axes(self, run: Callable[[Request], T], request: Request) -> T:
        return on_one_replica(self._axis_names, lambda: run(request))


def _borrower_as_forward(module: Any, borrower: Callable[[dict[str, Any]], T]) -> Callable[..., T]:
    """A forward pass that gives a loss the module, and NNX's `rngs` or Equinox's `states`."""

    def lend(*, rngs: Any = None, states: Any = None) -> T:
        own = {"module": module, "rngs": rngs, "states": states}
        return borrower({name: value for name, value in own.items() if value is not None})

    return lend
