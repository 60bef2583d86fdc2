"""Flax NNX."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util

from adapters._core.contract import Adapter, Call, LayerOutputs, OutputStates, Weights
from adapters._core.injection import MODULE_NAMES, Injector, Request, name_of
from adapters._core.keys import named_key
from adapters._core.paths import join
from adapters._core.trees import Params, Preds, PyTree, States, cast_like, is_array, strong
from adapters.backends._layers import Recorder, grew, intercept, is_mixed, norm_in_float32, set_mode

Path = tuple[Any, ...]
_NAMES = (*MODULE_NAMES, "rngs")
_NOT_CARRIED = (nnx.RngState, nnx.Intermediate, nnx.Perturbation)


class NNXAdapter(Adapter):
    """`params` holds each `nnx.Param`, and `states` the other variables, as nested dicts.

    Random streams are in neither: each call keys them anew from its `rng`.
    """

    def __init__(self, module: nnx.Module) -> None:
        self._label = f"module {type(module).__name__!r}"
        if not callable(module):
            raise TypeError(f"{self._label} cannot be called. Give it a __call__(self, x) method.")
        self._injector = Injector(module.__call__, self._label)
        self._graphdef, state = nnx.split(nnx.clone(module))
        self._variables = dict(nnx.to_flat_state(state))
        self._params: dict[Path, Any] = {}
        self._states: dict[Path, Any] = {}
        for path, variable in self._variables.items():
            leaves = jax.tree.leaves(variable)
            if isinstance(variable, _NOT_CARRIED) or not leaves or not all(map(_numeric, leaves)):
                continue
            inexact = all(jnp.issubdtype(jnp.asarray(leaf).dtype, jnp.inexact) for leaf in leaves)
            trains = inexact and isinstance(variable, nnx.Param)
            (self._params if trains else self._states)[path] = jax.tree.map(strong, _get(variable))

    def init(self, rng: jax.Array) -> Call:
        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            params, states = self.initial_weights()
            module = self._build(params, states, False, rng)
            preds = _call(module, self._injector, Request(args, kwargs, False, rng, True))
            self._carried(module, states)
            return OutputStates(preds, params, states)

        return call

    def apply(self, params: Params, states: States, training: bool, rng: jax.Array) -> Call:
        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            module = self._build(params, states, training, rng)
            if is_mixed(params, states):
                for _, layer in list(nnx.iter_modules(module)):
                    if isinstance(layer, nnx.BatchNorm):
                        intercept(layer, norm_in_float32)
            preds = _call(module, self._injector, Request(args, kwargs, training, rng))
            return OutputStates(preds, params, self._carried(module, states))

        return call

    def to_module(self, params: Params, states: States) -> nnx.Module:
        return self._build(params, states, False, jax.random.key(0))

    def initial_weights(self) -> Weights:
        return _nested(self._params), _nested(self._states)

    def input_signature(self) -> inspect.Signature:
        return self._injector.inputs(_NAMES)

    def layer_outputs(self, params: Params, states: States) -> Callable[..., LayerOutputs]:
        def call(*args: PyTree, **kwargs: PyTree) -> LayerOutputs:
            recorder, module = Recorder(), self.to_module(params, states)
            for path, layer in list(nnx.iter_modules(module)):
                if not _is_sequential(layer):
                    recorder.watch(join(*path), layer)
            request = Request(args, kwargs, False, jax.random.key(0))
            recorder.record("", _call(module, self._injector, request))
            return recorder.outputs()

        return call

    def _build(self, params: Params, states: States, training: bool, rng: jax.Array) -> nnx.Module:
        """A new module that shares no variable with any other."""
        variables = {}
        for path, variable in self._variables.items():
            if path in self._params or path in self._states:
                value = _at(params if path in self._params else states, path)
            elif isinstance(variable, nnx.RngKey):
                value = jax.random.split(named_key(rng, join(*path)), _get(variable).shape)
            elif isinstance(variable, nnx.RngCount):
                value = jnp.zeros(_get(variable).shape, _get(variable).dtype)
            else:
                value = _get(variable)
            structure = jax.tree.structure(variable)
            variables[path] = jax.tree.unflatten(structure, jax.tree.leaves(value))
        module = nnx.merge(self._graphdef, nnx.from_flat_state(variables), copy=True)
        for _, layer in list(nnx.iter_modules(module)):
            set_mode(layer, training)
        # Through the class, in case a flag called `train` hides the method.
        (type(module).train if training else type(module).eval)(module)
        return module

    def _carried(self, module: nnx.Module, states: States) -> Any:
        """The states after a call, without whatever it sowed."""
        after = dict(nnx.to_flat_state(nnx.state(module)))
        for path, variable in after.items():
            if path not in self._variables and isinstance(variable, nnx.Param | nnx.BatchStat):
                raise ValueError(
                    f"{self._label} made {join(*path)!r} during a call, so each step would start "
                    "it afresh. Make it in __init__, or call the module once before wrapping it."
                )
        carried = {}
        for path in self._states:
            old = _at(states, path)
            new = _get(after[path]) if path in after else old
            carried[path] = old if grew(old, new) else cast_like(new, old)
        return _nested(carried)


def _call(layer: Any, injector: Injector, request: Request) -> Preds:
    """Call a layer with what it asks for. A `Sequential`'s signature hides what its own do."""

    def injected(index: int, part: Any) -> Callable[..., Preds]:
        own = Injector(part, f"layer {name_of(part)!r}")
        if not (_is_sequential(part) or any(map(own.asks, _NAMES))):
            return part
        inner = request._replace(rng=named_key(request.rng, str(index)))
        return lambda *args, **kwargs: _call(part, own, inner._replace(args=args, kwargs=kwargs))

    if _is_sequential(layer):
        parts = [injected(index, part) for index, part in enumerate(layer.layers)]
        return nnx.Sequential(*parts)(*request.args, **request.kwargs)
    streams = {"rngs": nnx.Rngs(named_key(request.rng, "/"))} if injector.asks("rngs") else {}
    args, kwargs = request.bind(injector, **streams)
    return layer(*args, **kwargs)


def _is_sequential(layer: Any) -> bool:
    return isinstance(layer, nnx.Sequential) and type(layer).__call__ is nnx.Sequential.__call__


def _get(variable: Any) -> Any:
    """The value of a variable as it is stored, or an attribute that is a bare array."""
    return variable.get_raw_value() if isinstance(variable, nnx.Variable) else variable


def _numeric(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, bool | int | float | complex | jnp.generic)


def _at(tree: PyTree, path: Path) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def _nested(values: dict[Path, Any]) -> Any:
    return traverse_util.unflatten_dict(values) or None
