"""The adapter of Keras's layers and models."""

import copy
import functools
import inspect
import keyword
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import keras

from adapters._core import added
from adapters._core.batch import input_names
from adapters._core.call_config import Flags, Modes, from_framework, parts
from adapters._core.contract import ModuleInfo, OutputStates, Refrozen, Weights
from adapters._core.errors import listing, not_among
from adapters._core.foreign import ForeignFiles
from adapters._core.injection import Args, Kwargs, Record, Request
from adapters._core.paths import by_path, join
from adapters._core.trees import Params, PyTree, Shapes, States, cast_like, is_narrow, strong
from adapters._wrappers.attention import half_dtype
from adapters.backends._base import Backend
from adapters.backends._layers import (
    Builds,
    half_precision,
    matched,
    mode_arguments,
    nested,
    recorded,
)
from adapters.backends.keras import copies, private_api
from adapters.backends.keras.compile import Compiled, LinkedModel, is_compiled
from adapters.backends.keras.copies import Copy, map_weights, seed_state, split, weights_of
from adapters.backends.keras.private_api import layers_of
from adapters.backends.keras.scoring import REGULARIZATION

_P = inspect.Parameter


class KerasAdapter(Backend):
    """`params` holds the trainable weights and `states` the others, by layer and weight name.

    Each call works on its own copy of the layers, so Keras is free to write on them.
    """

    def __init__(self, model: keras.Layer) -> None:
        copies.require_jax()
        super().__init__(f"Keras layer {model.name!r}")
        self._model, self._original = Copy(model).with_own_arrays(), copies.Original(model)
        self._compiled = Compiled(self._model, model, self._original)
        self._builds = Builds[keras.Layer](self._model if copies.is_built(self._model) else None)
        self._followed: list[bool | None] = []  # The user's `trainable`s, when ours were alike.
        self._constraints: dict[str, keras.constraints.Constraint] = {}
        self._overwritten: set[str] = set()
        self._note_weights(self._model)
        with private_api.outside_scope():  # After a call, they then hold that call's values alone.
            for metric in filter(_is_mean, self._model.metrics):
                metric.reset_state()

    def __getstate__(self) -> dict[str, Any]:
        """Note the names that the user chose, which `is_written_out` cannot tell after a load."""
        names = [layer.name for layer in layers_of(self._model)]
        return super().__getstate__() | {"chosen": set(filter(copies.is_written_out, names))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        chosen = state.pop("chosen")
        vars(self).update(state)
        for layer in layers_of(self._model):  # Chosen names are interned again, and no others.
            layer.name = sys.intern(layer.name) if layer.name in chosen else f"_{layer.name}"[1:]
        self._builds.make_again(self._template)

    def to_module(self, params: Params, states: States) -> keras.Layer:
        def fill(template: keras.Layer) -> keras.Layer:
            own = Copy(template)
            with private_api.outside_scope():
                for variable, value in _assignments(own.root, params, states):
                    if is_narrow(variable.value) and value.dtype == jnp.float32:
                        _widen(own.root, variable)
                    variable.assign(jnp.asarray(value, variable.dtype))
                _initialize(own.parts)
            copies.refresh_normalization(own.root)
            return own.with_own_arrays()

        return self._builds.fill(fill)

    def initial_weights(self) -> Weights | None:
        model = self._builds.given
        return None if model is None else map_weights(lambda _, one: strong(one.value), model)

    def input_signature(self) -> inspect.Signature:
        """A graph's several inputs go by name, which tells a list of them from one of batches."""
        own, model = self._injector.inputs(), self._model
        if self._calling.method is not None or not _is_graph(model):
            return own
        names = _input_names(model) if isinstance(model, keras.Function) else []
        if len(names) < 2 or any(not n.isidentifier() or keyword.iskeyword(n) for n in names):
            return inspect.Signature([_P("inputs", _P.VAR_POSITIONAL)])  # A dict is passed whole.
        inputs = (layer for layer in model.layers if isinstance(layer, keras.layers.InputLayer))
        default = None if any(layer.optional for layer in inputs) else _P.empty
        return inspect.Signature([_P(n, _P.POSITIONAL_OR_KEYWORD, default=default) for n in names])

    def _forward(self) -> Callable[..., Any]:
        method = self._method_of(self._model)
        return method.call if isinstance(method, keras.Layer) else method

    def _info(self) -> ModuleInfo:
        compiled, info = self._compiled, super()._info()
        if self._calling.method is None:  # What it was compiled with is meant for `call`.
            info = info.replace(compiled=compiled.options, inputs=_input_shapes(self._model))
            info = info.replace(output_names=compiled.output_names, skipped=compiled.skipped)
        return info.replace(
            origins=lambda params: self._original.origins,
            frozen=self._frozen,
            losses_get_module=bool(self._builds),
            read=compiled.read,
            constraints=self._constraints,
            is_overwritten=self._overwritten.__contains__,
            describes_outputs=True,
            link=lambda module: LinkedModel(module) if is_compiled(module) else None,
            build=self._build_alike,
            files=ForeignFiles(_write, _read) if isinstance(self._model, keras.Model) else None,
        )

    def _refrozen(self, params: Params, states: States) -> Refrozen:
        if (trainable := self._original.trainable()) == self._followed:
            return self, params, states
        if (model := self._original.frozen_alike(self._model)) is self._model:
            self._followed = trainable
            return self, params, states
        other, builds = copy.copy(self), self._builds.map(self._original.frozen_alike)
        vars(other).update(_model=model, _builds=builds, _followed=trainable)
        if builds:
            values = by_path(params) | by_path(states)
            params, states = map_weights(lambda path, _: values.get(path), builds.latest())
        return other, params, states

    def _frozen(self, params: Params) -> set[str]:
        """The states that would be params but for `trainable = False`."""
        if not self._builds:
            return set()
        model = self._builds.latest()
        trainable = {id(w) for layer in layers_of(model) for w in private_api.trained_by(layer)}
        return {join(*path) for path, weight in split(model)[1].items() if id(weight) in trainable}

    def _init(self, request: Request) -> OutputStates:
        template = self._template(request)
        params, states = copies.starting_weights(template, request.rng, self._calling.own_seeds)
        out = self._apply(params, states, request._replace(initializing=False))
        return out._replace(states=states)

    def _apply(self, params: Params, states: States, request: Request) -> OutputStates:
        if half_dtype.value:
            private_api.cast_for_fused_attention()
        model = Copy(self._template(request)).root
        if dtype := half_precision(params, split(model)[0], request):
            for layer in layers_of(model):
                # A layer would cast its inputs back. A graph must not round float32 token ids.
                if layer.dtype_policy.name == "float32" and not _is_graph(layer):
                    layer.dtype_policy = f"mixed_{dtype}"
        _set_modes(model, self._modes(request.training, params, request.held), request.record)
        values, weights = _assignments(model, params, states), set(map(id, model.weights))
        seeds = [variable for variable in model.variables if id(variable) not in weights]
        values += [(seed, seed_state(request.rng, f"seed {i}")) for i, seed in enumerate(seeds)]
        with keras.StatelessScope(values, collect_losses=True, initialize_variables=False) as scope:
            copies.refresh_normalization(model)
            request = request._replace(rng=seed_state(request.rng, ""))
            layer, args, kwargs = self._call_of(model, request)
            preds = layer(*args, **kwargs)
            self._report(model, preds, scope)
        new = {path: scope.get_current_value(weight) for path, weight in split(model)[1].items()}
        return OutputStates(preds, params, cast_like(nested(new), states))

    def _call_of(self, model: keras.Layer, request: Request) -> tuple[keras.Layer, Args, Kwargs]:
        """The layer to call and its arguments. Several inputs go as a tuple if it takes one."""
        signature, args, kwargs = self._injector.inputs(), request.args, request.kwargs
        names = [name for name in input_names(signature)[0] if name != "mask"]
        spreads = any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values())
        if len(args) > 1 and len(names) == 1 and not spreads:
            args = (args,)
        if isinstance(layer := self._method_of(model), keras.Function):
            x, kwargs = (args[0], kwargs) if args else (kwargs, {})
            args = (_graph_inputs(layer, x),)
        request = request._replace(args=args, kwargs=kwargs)
        args, kwargs = request.bind(self._injector, rng=request.rng)
        layer = layer if isinstance(layer, keras.Layer) else MethodLayer(layer)
        return layer, args, {"training": request.training, **kwargs}

    def _report(self, model: keras.Layer, preds: PyTree, scope: keras.StatelessScope) -> None:
        """Add the losses, masks and tracked means of a call, from within its scope."""
        regularized = [weight for weight in model.trainable_weights if weight.regularizer]
        losses = scope.losses + [w.regularizer(scope.get_current_value(w)) for w in regularized]
        if losses:
            added.add_loss(REGULARIZATION, sum(jnp.sum(loss, dtype=float) for loss in losses))
        added.set_masks({path: private_api.mask_of(one) for path, one in by_path(preds).items()})
        for metric in {id(metric): metric for metric in model.metrics}.values():
            is_updated = any(scope.get_current_value(one) is not None for one in metric.variables)
            if is_updated and _is_mean(metric):
                added.add_metric(metric.name, metric.result())
            elif is_updated:
                self._calling.seen.unlogged.add(metric.name)

    def _template(self, request: Request) -> keras.Layer:
        """The model, built for these inputs. Weights that the build adds have no value yet."""

        def build() -> keras.Layer:
            model = Copy(self._model).root
            copies.build(model, (request.args, request.kwargs), self._call_of)
            self._note_weights(model)
            return model

        return self._builds.get(self._calling, request, build)

    def _build_alike(self, model: keras.Model) -> None:
        if self._builds.inputs and len(weights_of(model)) < len(weights_of(self._builds.latest())):
            copies.build(model, self._builds.inputs[-1], self._call_of)
            _initialize([*model.variables, *model.metrics_variables])

    def _note_weights(self, model: keras.Layer) -> None:
        self._constraints |= {p: w.constraint for p, w in weights_of(model).items() if w.constraint}
        trained = split(model)[0].items()
        self._overwritten |= {join(*path) for path, w in trained if w.overwrite_with_gradient}


def _write(module: keras.Model, path: Path) -> None:
    (module.save_weights if path.name.endswith(".weights.h5") else module.save)(str(path))


def _read(module: keras.Model, path: Path) -> Weights:
    module.load_weights(str(path))
    return map_weights(lambda _, weight: weight.value, module)


class MethodLayer(keras.Layer):
    """A method as a layer: only within a layer's call does Keras hand `training` to the others."""

    def __init__(self, method: Callable[..., Any]) -> None:
        super().__init__(name="method", autocast=False)
        self._method, self.built = method, True
        private_api.accept_any_argument(self)

    def call(self, *args: PyTree, training: bool = False, **kwargs: PyTree) -> Any:
        asks = "training" in inspect.signature(self._method).parameters
        return self._method(*args, **kwargs, **{"training": training} if asks else {})


def _set_modes(model: keras.Layer, modes: Modes, record: Record | None) -> None:
    """Keras passes `training` on by itself. This sets users' flags and obeys `inference=`."""
    for names, layer in copies.layer_paths(model).items():
        path, is_users = join(*names), not from_framework(type(layer))
        if is_users and (mode := modes.of(path)) is not None:
            public = {name: value for name, value in parts(layer).items() if name[0] != "_"}
            Flags(modes.calling, mode).set(layer, public)
        modes.calling.seen.note(layer, type(layer).call)
        needs_mode = modes.forced(path) or is_users
        if needs_mode and (flags := mode_arguments(modes, path, layer, type(layer).call)):
            layer.call = functools.partial(flags, layer.call)
        if record:
            layer.call = functools.partial(recorded, record, path, layer.call)


def _is_graph(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.Function | keras.Sequential)


def _is_mean(metric: keras.Metric) -> bool:
    return type(metric).result is keras.metrics.Mean.result


def _input_names(model: keras.Model) -> list[str]:
    return list(model.input) if isinstance(model.input, Mapping) else [t.name for t in model.inputs]


def _input_shapes(model: keras.Layer) -> Shapes:
    """One row of the inputs that a model was made with. None if it has none, or a size is open."""
    inputs = getattr(model, "inputs", None) if _is_graph(model) else None
    if inputs is None or any(None in tensor.shape[1:] for tensor in inputs):
        return None
    shapes = [jax.ShapeDtypeStruct((t.shape[0] or 1, *t.shape[1:]), t.dtype) for t in inputs]
    if isinstance(model, keras.Function) and isinstance(model.input, Mapping):
        return keras.tree.pack_sequence_as(dict(model.input), shapes)
    return shapes[0] if len(shapes) == 1 else tuple(shapes)


def _graph_inputs(model: keras.Model, x: Any) -> Any:
    """Inputs in the structure that a functional model was made with."""
    names, by_name = _input_names(model), isinstance(model.input, Mapping)
    if isinstance(x, Mapping):
        if unknown := [key for key in x if key not in names]:
            problem = f"x has the key {unknown[0]!r}, which matches no input of the Keras model"
            raise not_among(unknown[0], names, "Its inputs are", problem)
        x = {name: x.get(name) for name in names}  # Keras names a None that is not optional.
        return x if by_name else keras.tree.pack_sequence_as(model.input, [*x.values()])
    if by_name and len(names) > 1:
        raise ValueError(
            f"The Keras model takes its inputs by name, but got a {type(x).__name__}. "
            f"Pass a dict with the keys {listing(names)}."
        )
    if len(leaves := keras.tree.flatten(x)) != len(model.inputs):
        raise ValueError(
            f"The Keras model takes {len(model.inputs)} inputs ({listing(names)}), but got "
            f"{len(leaves)}. Pass them as a tuple or a dict."
        )
    return keras.tree.pack_sequence_as(model.input, leaves)


def _assignments(model: keras.Layer, params: Params, states: States) -> list[tuple[Any, Any]]:
    trained, others = split(model)
    values = matched("params", params, trained) | matched("states", states, others)
    return [(weight, values[path]) for path, weight in (trained | others).items()]


def _initialize(parts: list[Any]) -> None:
    """Give each variable that has only an initializer its value."""
    for part in parts:
        if isinstance(part, keras.Variable) and private_api.value_of(part) is None:
            part.assign(part.value)


def _widen(model: keras.Layer, variable: keras.Variable) -> None:
    """Let a weight hold float32, as a merged LoRA matrix may. Its layer would cast it back."""
    private_api.set_dtype(variable, "float32")
    holders = [layer for layer in layers_of(model) if any(w is variable for w in layer.weights)]
    holders[-1].dtype_policy = "float32"
