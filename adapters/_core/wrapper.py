"""Adapters around other adapters, which add what those cannot do for themselves."""

import copy
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, Self, TypeVar, cast

import jax

from adapters._core.call_config import CallConfig
from adapters._core.contract import Adapter, Call, ModuleInfo, OutputStates, Refrozen, Weights
from adapters._core.injection import Injector, Request
from adapters._core.trees import Params, PyTree, States, conform, with_zeros

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])


def starting_from(adapter: Adapter, params: Params, states: States) -> Adapter:
    """The adapter's module, starting from the given weights where they are not None."""
    own = adapter._starting_from(params, states)
    return Preset(adapter, params, states) if own is None else own


def with_calling(adapter: Adapter, **changes: Any) -> Adapter:
    """An adapter of the same module, with some fields of its `CallConfig` changed."""
    if (own := adapter._with_calling(**changes)) is not None:
        return own
    calling = CallConfig(**changes)
    if calling.method is not None:
        adapter = adapter.with_method(calling.method)
    has_options = calling.args or calling.keywords or calling.inject or calling.inference
    return ByKeyword(adapter, calling) if has_options else adapter


def has_forward(adapter: Adapter) -> bool:
    """Whether the module has a forward pass. One that only losses call need not have one."""
    try:
        with_calling(adapter, for_losses=False)
    except TypeError:
        return False
    return True


def _delegated(method: Method) -> Method:
    name = method.__name__
    return cast(Method, lambda self, *args, **kwargs: getattr(self.inner, name)(*args, **kwargs))


class Wrapper(Adapter):
    """An adapter that delegates every method to `inner`. Subclasses override some."""

    def __init__(self, inner: Adapter) -> None:
        self.inner = inner

    init = _delegated(Adapter.init)
    apply = _delegated(Adapter.apply)
    to_module = _delegated(Adapter.to_module)
    initial_weights = _delegated(Adapter.initial_weights)
    input_signature = _delegated(Adapter.input_signature)
    layer_path = _delegated(Adapter.layer_path)
    layer_outputs = _delegated(Adapter.layer_outputs)
    _info = _delegated(Adapter._info)
    _get_calling = _delegated(Adapter._get_calling)
    _with_added_params = _delegated(Adapter._with_added_params)

    def __repr__(self) -> str:
        return repr(self.inner)

    @property
    def stages(self) -> dict[str, Adapter]:
        return self.inner.stages  # type: ignore[attr-defined]

    def with_method(self, name: str) -> Adapter:
        return with_calling(self, method=name)

    def _around(self, inner: Adapter) -> Self:
        other = copy.copy(self)
        other.inner = inner
        return other

    def _starting_from(self, params: Params, states: States) -> Adapter:
        return self._around(starting_from(self.inner, params, states))

    def _with_calling(self, **changes: Any) -> Adapter:
        return self._around(with_calling(self.inner, **changes)) if changes else self

    def _refrozen(self, params: Params, states: States) -> Refrozen:
        inner, params, states = self.inner._refrozen(params, states)
        return self if inner is self.inner else self._around(inner), params, states


class ByKeyword(Wrapper):
    """Passes bound constants and injected values to a user's own adapter, as further inputs.

    To `inference=`, its module is a single layer.
    """

    def __init__(self, inner: Adapter, calling: CallConfig) -> None:
        super().__init__(inner)
        self._calling, kind = calling, inspect.Parameter

        def call() -> None: ...

        # In a chain, a name of `inject=` may be meant for another stage.
        names = dict.fromkeys([*calling.keywords, *(() if calling.place else calling.inject)])
        named = [kind(name, kind.KEYWORD_ONLY) for name in names]
        anything = [kind("args", kind.VAR_POSITIONAL), *named, kind("kwargs", kind.VAR_KEYWORD)]
        vars(call)["__signature__"] = inner.input_signature() or inspect.Signature(anything)
        self._injector = Injector(call, f"the module of {type(inner).__name__}", calling)

    def init(self, rng: jax.Array) -> Call:
        return self._given(self.inner.init(rng), Request((), {}, False, rng, True))

    def apply(self, params: Params, states: States, training: bool, rng: jax.Array) -> Call:
        training = not self._calling.in_inference("") and training
        call = self.inner.apply(params, states, training, rng)
        return self._given(call, Request((), {}, training, rng))

    def input_signature(self) -> inspect.Signature:
        return self._injector.inputs()

    def layer_outputs(self, params: Params, states: States) -> Callable[..., Any]:
        call = self.inner.layer_outputs(params, states)
        return self._given(call, Request((), {}, False, jax.random.key(0)))

    def _get_calling(self) -> CallConfig:
        return self._calling

    def _with_calling(self, **changes: Any) -> Adapter:
        inner = self.inner.with_method(changes["method"]) if changes.get("method") else self.inner
        return ByKeyword(inner, dataclasses.replace(self._calling, **changes))

    def _given(self, f: Callable[..., T], request: Request) -> Callable[..., T]:
        def call(*args: PyTree, **kwargs: PyTree) -> T:
            args, kwargs = request._replace(args=args, kwargs=kwargs).bind(self._injector)
            return f(*args, **kwargs)

        return call


class Preset(Wrapper):
    """An adapter whose `init` gives weights that the user chose."""

    def __init__(self, inner: Adapter, params: Params, states: States) -> None:
        super().__init__(inner)
        self._given = params, states

    def init(self, rng: jax.Array) -> Call:
        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            preds, params, states = self.inner.init(rng)(*args, **kwargs)
            return OutputStates(preds, *with_zeros(self._replace(params, states)))

        return call

    def initial_weights(self) -> Weights | None:
        own = self.inner.initial_weights()
        if own is not None:
            return self._replace(*own)
        # Only the module's init can tell whether a part that was not given exists.
        return None if any(part is None for part in self._given) else self._given

    def _starting_from(self, params: Params, states: States) -> Adapter:
        return Preset(self.inner, *_either((params, states), self._given))

    def _info(self) -> ModuleInfo:
        inner = self.inner._info()
        return inner.replace(known_weights=lambda: _either(self._given, inner.known_weights()))

    def _refrozen(self, params: Params, states: States) -> Refrozen:
        inner, params, states = self.inner._refrozen(params, states)
        if inner is self.inner:
            return self, params, states
        _, *given = self.inner._refrozen(*(self.initial_weights() or self._given))
        return Preset(inner, *given), params, states

    def _replace(self, params: Params, states: States) -> Weights:
        given_params, given_states = self._given
        return (
            params if given_params is None else conform("params", given_params, params),
            states if given_states is None else conform("states", given_states, states),
        )


def _either(given: Weights, otherwise: Weights) -> Weights:
    params, states = (b if a is None else a for a, b in zip(given, otherwise, strict=True))
    return params, states
