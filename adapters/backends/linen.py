"""Flax linen."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import core, errors, traverse_util
from flax import linen as nn

from adapters._core.added import add_loss, collect, pass_on
from adapters._core.contract import Adapter, Call, LayerOutputs, OutputStates, Weights
from adapters._core.injection import Injector, Request, mode_value
from adapters._core.keys import as_key, named_key
from adapters._core.paths import join
from adapters._core.trees import Params, Preds, PyTree, States, cast_like, or_none, strong
from adapters.backends._layers import Recorder, grew

_NOT_STATE = ("params", "losses", "intermediates", "perturbations")


class LinenAdapter(Adapter):
    """`params` is linen's "params" collection, and `states` holds the others by name."""

    def __init__(self, module: nn.Module) -> None:
        self._variables = None
        if module.scope is not None:
            module, variables = module.unbind()
            self._variables = core.unfreeze(variables)
        label = f"module {type(module).__name__!r}"
        if not callable(module):
            raise TypeError(f"{label} cannot be called. Give it a __call__(self, x) method.")
        self._module = module
        self._injector = Injector(module.__call__, label)
        self._streams = {"dropout"}
        # A field left at None is linen's way to say that the call's argument decides.
        flag = bool if self._injector.asks("training") else bool | None
        names = [f.name for f in dataclasses.fields(module) if mode_value(f.name, True) is not None]
        self._mode_fields = [name for name in names if isinstance(getattr(module, name), flag)]

    def init(self, rng: jax.Array) -> Call:
        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            if (weights := self.initial_weights()) is not None:
                return self.apply(*weights, False, rng)(*args, **kwargs)._replace(states=weights[1])
            # In training mode, so that layers which only training uses get their weights.
            request = Request(args, kwargs, True, rng)
            preds, variables = self._run(None, request)
            params, states = _split(variables)
            return OutputStates(preds, params, states and self._at_start(params, states, request))

        return call

    def apply(self, params: Params, states: States, training: bool, rng: jax.Array) -> Call:
        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            preds, changed = self._run(_merge(params, states), Request(args, kwargs, training, rng))
            if states is None:
                return OutputStates(preds, params, None)
            old, new = _flat(states), _flat(changed)
            new = old | {path: new[path] for path in old if not grew(old[path], new[path])}
            new = cast_like(new, old)
            return OutputStates(preds, params, traverse_util.unflatten_dict(new))

        return call

    def to_module(self, params: Params, states: States) -> nn.Module:
        rngs = {"params": jax.random.key(0)}  # Streams that are not named fall back on this one.
        return self._in_mode(False).bind(_merge(params, states), rngs=rngs)

    def initial_weights(self) -> Weights | None:
        return _split(self._variables) if self._variables else None

    def input_signature(self) -> inspect.Signature:
        return self._injector.inputs()

    def layer_path(self, state_path: str) -> str:
        return state_path.partition("/")[2]

    def layer_outputs(self, params: Params, states: States) -> Callable[..., LayerOutputs]:
        def call(*args: PyTree, **kwargs: PyTree) -> LayerOutputs:
            recorder = Recorder()
            with nn.intercept_methods(recorder.interceptor(lambda layer: join(*layer.path))):
                self.apply(params, states, False, jax.random.key(0))(*args, **kwargs)
            return recorder.outputs()

        return call

    def _at_start(self, params: Params, states: States, request: Request) -> States:
        """The states of an init in training mode, less what that call did to them."""

        def run(variables: PyTree, training: bool) -> dict[tuple[str, ...], Any]:
            with collect():  # The first call has reported its losses and metrics.
                return _flat(self._run(variables, request._replace(training=training))[1])

        start = _flat(states)
        if any(isinstance(value, tuple) for value in start.values()):
            again = jax.eval_shape(lambda: run(_merge(params, states), True))
            start = {path: old for path, old in start.items() if not grew(old, again[path])}
        if start and (self._mode_fields or self._injector.asks("training")):
            # A layer that never asks is_initializing() has already updated its statistics.
            untouched = run(None, False)
            start = cast_like({path: untouched.get(path, start[path]) for path in start}, start)
        return or_none(traverse_util.unflatten_dict(start))

    def _in_mode(self, training: bool) -> nn.Module:
        flags = {name: mode_value(name, training) for name in self._mode_fields}
        return self._module.clone(**flags)

    def _run(self, variables: PyTree, request: Request) -> tuple[Preds, dict[str, PyTree]]:
        """The output and the variables after one call, which makes them if given None."""
        module, rng, initializing = self._in_mode(request.training), request.rng, variables is None
        args, bound = request.bind(self._injector, initializing=initializing)
        for name in self._mode_fields:
            if not self._injector.requires(name):  # Linen refuses a flag that is set twice.
                bound.pop(name, None)
        # Init falls back on "params", so its result must not depend on what apply has learned.
        streams = {"dropout"} if initializing else set(self._streams)
        while True:
            rngs = {name: named_key(rng, name) for name in sorted(streams)}
            try:
                with collect() as added:
                    if initializing:
                        rngs["params"] = as_key(rng)
                        result = module.init_with_output(rngs, *args, **bound)
                    else:
                        mutable = core.DenyList(("params", "intermediates", "perturbations"))
                        result = module.apply(variables, *args, **bound, rngs=rngs, mutable=mutable)
            except errors.InvalidRngError as error:
                # Linen names a missing stream only in this error. Its fallback on "params"
                # would repeat one key across a scan that splits the stream by name.
                missing = re.search(r'needs PRNG for "(.+?)"', str(error))
                if missing is None or missing[1] in streams:
                    raise
                streams.add(missing[1])
                self._streams = self._streams | streams
            else:
                pass_on(added)
                for path, sown in _flat(result[1].get("losses", {})).items():
                    for value in jax.tree.leaves(sown):
                        add_loss(path[-1], value)
                return result[0], core.unfreeze(result[1])


def _flat(tree: Mapping[str, Any]) -> dict[tuple[str, ...], Any]:
    return traverse_util.flatten_dict(tree)


def _split(variables: Mapping[str, Any]) -> tuple[Any, Any]:
    states = {path: value for path, value in _flat(variables).items() if path[0] not in _NOT_STATE}
    weights = or_none(variables.get("params")), or_none(traverse_util.unflatten_dict(states))
    return jax.tree.map(strong, weights)


def _merge(params: Params, states: States) -> dict[str, Any]:
    return {**(states or {}), **({} if params is None else {"params": params})}
