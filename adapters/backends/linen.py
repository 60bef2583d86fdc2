"""Flax linen."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import core, errors, traverse_util
from flax import linen as nn

from adapters._core.contract import Adapter, OutputStates
from adapters._core.extras import add_loss, collect, pass_on
from adapters._core.injection import Injector, mode_value
from adapters._core.paths import join
from adapters._core.trees import as_key, cast_like, named_key, or_none, strong

_NOT_STATE = ("params", "losses", "intermediates", "perturbations")


class LinenAdapter(Adapter):
    """`params` is linen's "params" collection, and `states` holds the others by name."""

    def __init__(self, module: nn.Module) -> None:
        self._variables = None
        if module.scope is not None:
            module, variables = module.unbind()
            self._variables = core.unfreeze(variables)
        self._module = module
        self._injector = Injector(module.__call__, f"module {type(module).__name__!r}")
        self._streams = {"dropout"}
        self._mode_fields = [
            field.name
            for field in dataclasses.fields(module)
            if mode_value(field.name, True) is not None
            and isinstance(getattr(module, field.name), bool)
        ]

    def init(self, rng: jax.Array) -> Callable[..., OutputStates]:
        def call(*args: Any, **kwargs: Any) -> OutputStates:
            if (weights := self.initial_weights()) is not None:
                return self.apply(*weights, False, rng)(*args, **kwargs)._replace(states=weights[1])
            preds, variables = self._run({}, True, rng, args, kwargs)
            params, states = _split(variables)
            if states and any(isinstance(value, tuple) for value in _flat(states).values()):
                _, again = jax.eval_shape(lambda: self._run(variables, True, rng, args, kwargs))
                states = _without_sown(states, again)
            return OutputStates(preds, params, states)

        return call

    def apply(
        self, params: Any, states: Any, training: bool, rng: jax.Array
    ) -> Callable[..., OutputStates]:
        def call(*args: Any, **kwargs: Any) -> OutputStates:
            preds, changed = self._run(_merge(params, states), training, rng, args, kwargs, False)
            for path, sown in _flat(changed.get("losses", {})).items():
                for value in jax.tree.leaves(sown):
                    add_loss(path[-1], value)
            if states is None:
                return OutputStates(preds, params, None)
            flat = _flat(changed)
            new = {path: flat.get(path, old) for path, old in _flat(states).items()}
            new = cast_like(new, _flat(states))
            return OutputStates(preds, params, traverse_util.unflatten_dict(new))

        return call

    def to_module(self, params: Any, states: Any) -> nn.Module:
        rngs = {"params": jax.random.key(0)}  # Streams that are not named fall back on this one.
        return self._in_mode(False).bind(_merge(params, states), rngs=rngs)

    def initial_weights(self) -> tuple[Any, Any] | None:
        return _split(self._variables) if self._variables else None

    def input_signature(self) -> inspect.Signature:
        return self._injector.inputs()

    def layer_path(self, state_path: str) -> str:
        return state_path.partition("/")[2]

    def layer_outputs(self, params: Any, states: Any) -> Callable[..., dict[str, Any]]:
        def call(*args: Any, **kwargs: Any) -> dict[str, Any]:
            outputs = {}

            def record(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
                output = method(*args, **kwargs)
                if context.method_name == "__call__":
                    outputs[join(*context.module.path)] = output
                return output

            with nn.intercept_methods(record):
                self.apply(params, states, False, jax.random.key(0))(*args, **kwargs)
            return outputs

        return call

    def _in_mode(self, training: bool) -> nn.Module:
        return self._module.clone(
            **{name: mode_value(name, training) for name in self._mode_fields}
        )

    def _run(
        self,
        variables: Any,
        training: bool,
        rng: jax.Array,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        initializing: bool = True,
    ) -> tuple[Any, Any]:
        module = self._in_mode(training)
        offer = {"training": training, "rng": named_key(rng, ""), "initializing": initializing}
        args, bound = self._injector.bind(args, kwargs, offer)
        for name in self._mode_fields:
            if not self._injector.requires(name):  # Linen refuses a flag that is set twice.
                bound.pop(name, None)
        while True:
            rngs = {name: named_key(rng, name) for name in self._streams}
            try:
                with collect() as extras:
                    if initializing and not variables:
                        rngs["params"] = as_key(rng)
                        result = module.init_with_output(rngs, *args, **bound)
                    else:
                        mutable = core.DenyList(("params", "intermediates", "perturbations"))
                        result = module.apply(variables, *args, **bound, rngs=rngs, mutable=mutable)
            except errors.InvalidRngError as error:
                # Linen names a missing stream only in this error. Its fallback on "params"
                # would repeat one key across a scan that splits the stream by name.
                missing = re.search(r'needs PRNG for "(.+?)"', str(error))
                if missing is None or missing[1] in self._streams:
                    raise
                self._streams = self._streams | {missing[1]}
            else:
                pass_on(extras)
                return result[0], core.unfreeze(result[1])


def _flat(tree: Mapping[str, Any]) -> dict[tuple[str, ...], Any]:
    return traverse_util.flatten_dict(tree)


def _split(variables: Mapping[str, Any]) -> tuple[Any, Any]:
    states = {name: tree for name, tree in variables.items() if name not in _NOT_STATE}
    return or_none(variables.get("params")), or_none(jax.tree.map(strong, states))


def _merge(params: Any, states: Any) -> dict[str, Any]:
    return {**(states or {}), **({} if params is None else {"params": params})}


def _without_sown(states: Any, after_another_call: Any) -> Any:
    """Drop what `sow` appends to: carried as state, it would grow at every step."""
    again = _flat(after_another_call)
    kept = {
        path: value
        for path, value in _flat(states).items()
        if jax.tree.structure(value) == jax.tree.structure(again.get(path, value))
    }
    return or_none(traverse_util.unflatten_dict(kept))
