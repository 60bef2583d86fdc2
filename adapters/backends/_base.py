"""`Backend`, the base class of our own adapters."""

import copy
import dataclasses
import functools
import inspect
from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NoReturn, Self, TypeVar

import jax
import numpy as np

from adapters._core import contract, trees
from adapters._core.added import collect, pass_on, unless_it_fails, with_added
from adapters._core.batch import Batch, count_rows
from adapters._core.call_config import MODULE_NAMES, CallConfig, Modes, from_framework
from adapters._core.compat import JaxError, cached_property
from adapters._core.contract import Adapter, Call, LayerOutputs, ModuleInfo, OutputStates, Weights
from adapters._core.errors import listing, not_among, refuse
from adapters._core.injection import Injector, Request
from adapters._core.paths import above, by_path, join, replace_by_path
from adapters._core.trees import Params, PyTree, States
from adapters._jaxpr.analysis import state_use
from adapters.backends._layers import recording

T = TypeVar("T")


class Backend(Adapter):
    """An adapter that follows a `CallConfig`, and is handed each call as a `Request`.

    For a module that comes with its weights, a subclass sets `_weights` and writes `_apply`.
    """

    _module: Any
    _weights: Weights | None = None
    """The params and states that the module came with."""
    _weight_origins: Mapping[str, contract.WeightOrigin] = {}
    """What the user's module holds for each param, from which ties are found."""
    _offered: tuple[str, ...] = MODULE_NAMES
    """The arguments that are filled by name, and so are not inputs."""
    _holds_weights = True
    """Whether a call builds an object with the weights in it, which a loss can be given."""

    def __init__(self, label: str) -> None:
        self._label, self._calling = label, CallConfig()
        self._axis_names: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle leaves out each cached property, which may hold local functions."""
        cls, own = type(self), vars(self)
        return {n: v for n, v in own.items() if not isinstance(getattr(cls, n, 0), cached_property)}

    def __repr__(self) -> str:
        return self._label

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def init(self, rng: jax.Array) -> Call:
        return self._of_inputs(self._init, Request((), {}, False, rng, initializing=True))

    def apply(self, params: Params, states: States, training: bool, rng: jax.Array) -> Call:
        calling = self._calling
        calling.seen.takes_mode |= "" in self._modes(False).trusted and not calling.place
        held = self._held_layers(params, states) if training else frozenset()
        training = not calling.in_inference("") and training and "" not in held
        run = functools.partial(self._apply_to_any_rows, params, states)
        return self._of_inputs(run, Request((), {}, training, rng, held=held))

    def layer_outputs(self, params: Params, states: States) -> Callable[..., LayerOutputs]:
        run = functools.partial(self._apply, params, states)
        request = Request((), {}, False, jax.random.key(0))
        return self._of_inputs(functools.partial(recording, run), request)

    def initial_weights(self) -> Weights | None:
        return trees.shallow_copy(self._weights)

    def input_signature(self) -> inspect.Signature:
        return self._injector.inputs(self._offered)

    def with_method(self, name: str) -> Self:
        return self._with_calling(method=name)

    @abstractmethod
    def _apply(self, params: Params, states: States, request: Request) -> OutputStates: ...

    def _init(self, request: Request) -> OutputStates:
        params, states = trees.with_zeros(self.initial_weights())
        return OutputStates(self._apply(params, states, request).preds, params, states)

    def _forward(self) -> Callable[..., Any]:
        """The method whose signature says what a call takes. A module may show its __init__'s."""
        method: Any = self._method_of(self._module)
        return method if inspect.isroutine(method) else method.__call__

    @cached_property
    def _injector(self) -> Injector:
        return Injector(self._forward(), self._label, self._calling)

    def _get_calling(self) -> CallConfig:
        return self._calling

    def _info(self) -> ModuleInfo:
        info = super()._info().replace(losses_get_module=self._holds_weights)
        return info.replace(origins=lambda params: dict(self._weight_origins))

    def _with_calling(self, **changes: Any) -> Self:
        other = copy.copy(self)
        other._calling = dataclasses.replace(self._calling, **changes)
        if changes.keys() - {"frozen", "held"}:
            vars(other).pop("_injector", None)
        other.input_signature()  # A method that does not exist is reported now.
        return other

    def _method_of(self, module: Any) -> Callable[..., Any]:
        """The forward pass of a module, or of a copy of it."""
        name, loss_fn = self._calling.method, self._calling.loss_fn
        if loss_fn is not None:
            return _loss_as_forward(module, loss_fn)
        if callable(method := module if name is None else getattr(module, name, None)):
            return method
        own = [cls for cls in type(module).__mro__ if not from_framework(cls)]
        methods = [n for cls in own for n, m in vars(cls).items() if callable(m) and n[0] != "_"]
        if name is not None:
            problem = f"{self._label} has no method {name!r}"
            raise not_among(name, methods, "Its methods are", problem)

        def fail(*args: PyTree, **kwargs: PyTree) -> NoReturn:
            raise TypeError(
                f"{self._label} cannot be called. Give it a __call__(self, x) method, or choose "
                f"one with Model(..., method=...). Its methods are: {listing(methods)}."
            )

        return fail if self._calling.for_losses else fail()

    def _modes(self, training: bool, params: Params = None, held: Collection[str] = ()) -> Modes:
        """The modes of one call. A forward pass that takes the mode is left to pass it on."""
        modes, own = Modes(self._calling, training, params, held), self._injector
        if self._calling.flags((*own.named, *own.bound), True):
            modes.trusted.add("")
        return modes

    def _held_layers(self, params: Params, states: States) -> frozenset[str]:
        """The layers whose statistics are frozen. One that holds others may also have dropout."""
        calling = self._calling
        if not (calling.frozen and (found := trees.statistics_by_layer(states, self.layer_path))):
            return frozenset()
        modes, is_held = Modes(calling, True, params), calling.held or (lambda path: False)
        paths = [*by_path(params), *map(self.layer_path, by_path(states))]
        outer = {layer for path in paths for layer in above(trees.layer_of(path))}
        return frozenset(
            layer
            for layer in found.keys() - outer
            if modes.is_frozen(layer) or any(is_held(join(calling.place, p)) for p in found[layer])
        )

    def _of_inputs(self, run: Callable[[Request], T], request: Request) -> Callable[..., T]:
        """`run` as a function of the inputs. If it meets an unbound axis name, that is bound."""

        def call(*a: PyTree, **kw: PyTree) -> T:
            while True:
                f: Callable[[], T] = functools.partial(run, request._replace(args=a, kwargs=kw))
                for name in sorted(self._axis_names) if self._takes_whole_batch() else ():
                    f = f if is_bound(name) else functools.partial(_on_one_replica, name, f)
                try:
                    with unless_it_fails():
                        return f()
                except NameError as error:  # JAX tells of an axis name in no other way.
                    if (found := set(JaxError.UNBOUND_AXIS.found_in(error))) <= self._axis_names:
                        raise
                    self._axis_names |= found

        return call

    def _takes_whole_batch(self) -> bool:
        """If not, the subclass maps the module over the rows, and binds `_axis_names` there."""
        return True

    def _apply_to_any_rows(self, params: Params, states: States, request: Request) -> OutputStates:
        """`_apply`, with a new value for each state whose shape does not suit this batch."""
        run = functools.partial(self._apply, params, request=request)
        if states is None:
            return run(states)
        old, rows = by_path(states), count_rows(Batch((request.args, request.kwargs)))
        try:
            with collect() as added:
                out = run(states)
        except Exception:
            if not (fresh := self._resized(states, request, rows)):
                raise
        else:
            # A single row does not fail: it is broadcast against the state's.
            grew = rows == 1 and any(count_rows(Batch(a)) > 1 for a in jax.tree.leaves(out.preds))
            reshaped = _reshaped(out.states, states)
            fresh = self._resized(states, request, rows) if grew or reshaped else {}
            if not (fresh or reshaped):
                pass_on(added)
                return out
        out = run(given := replace_by_path(states, fresh))
        unfit = fresh.keys() | _reshaped(out.states, states).keys()
        read, written = state_use(run, given)
        if lost := sorted(unfit & read & written):
            refuse(
                "lost_state",
                self._calling.allow,
                f"The module carries {listing(lost, 4)} from batch to batch, but this batch changes"
                f" the shape {np.shape(old[lost[0]])} to {np.shape(by_path(out.states)[lost[0]])}, "
                "so it would start afresh. Give all batches one size, and create the state for it.",
            )
        return out._replace(states=replace_by_path(out.states, {path: old[path] for path in unfit}))

    def _resized(self, states: States, request: Request, rows: int) -> dict[str, jax.Array]:
        """The starting value of each state that has a batch axis, and another shape here."""
        try:
            with collect():
                made = self._init(Request(request.args, request.kwargs, False, request.rng, True))
        except Exception:  # Then the fault lies elsewhere.
            return {}
        reshaped, in_loss = _reshaped(made.states, states), not (request.args or request.kwargs)
        return {path: leaf for path, leaf in reshaped.items() if in_loss or rows in leaf.shape}


def _reshaped(new: States, old: States) -> dict[str, jax.Array]:
    shapes = {path: np.shape(leaf) for path, leaf in by_path(old).items()}
    return {p: a for p, a in by_path(new).items() if np.shape(a) != shapes.get(p, np.shape(a))}


def _loss_as_forward(module: Any, loss_fn: Callable[[dict[str, Any]], T]) -> Callable[..., T]:
    """A forward pass that gives a loss the module, and NNX's `rngs` or Equinox's `states`."""

    def forward(*, rngs: Any = None, states: Any = None) -> T:
        own = {"module": module, "rngs": rngs, "states": states}
        return loss_fn({name: value for name, value in own.items() if value is not None})

    return forward


def is_bound(name: Hashable) -> bool:
    try:
        jax.lax.axis_size(name)
    except NameError:
        return False
    return True


def _on_one_replica(name: str, f: Callable[[], T]) -> T:
    """`f()` within an axis of size 1: even on several devices, a module gets the whole batch."""
    stacked = jax.vmap(with_added(f), axis_size=1, axis_name=name)()
    result, added = jax.tree.map(lambda leaf: leaf[0], stacked)
    pass_on(added)
    return result
