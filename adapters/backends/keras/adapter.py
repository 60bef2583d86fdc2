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

from adapters._core.batch import input_names
from adapters._core.contract import (
    LayerOutputs,
    ModuleInfo,
    OutputStates,
    Refrozen,
    Weights,
)
from adapters._core.errors import listing, suggestion
from adapters._core.foreign import ForeignFiles
from adapters._core.injection import Args, Kwargs, Request
from adapters._core.paths import by_path, join
from adapters._core.trees import Params, PyTree, Shapes, States, cast_like, is_narrow, strong
from adapters.backends._base import Backend
from adapters.backends._layers import Builds, Recorder, half_precision, matched, nested
from adapters.backends.keras import compile
from adapters.backends.keras.compile import Compiled, is_compiled
from adapters.backends.keras.copies import (
    Copy,
    MethodLayer,
    Original,
    build,
    compute_in,
    is_built,
    is_written_out,
    layer_paths,
    refresh_normalization,
    require_jax,
    seed_state,
    set_modes,
    split,
    starting_weights,
    weight_paths,
    with_own_arrays,
)
from adapters.backends.keras.in_place import LinkedModel
from adapters.backends.keras.private_api import (
    has_value,
    layers_of,
    made_trainable,
    outside_scope,
    set_dtype,
)

_P = inspect.Parameter
ANY_INPUTS = inspect.Signature([_P("inputs", _P.VAR_POSITIONAL)])
"""A signature under which a dict of inputs is passed whole."""


def _graph_names(model: keras.Model) -> list[str]:
    if isinstance(model.input, Mapping):
        return list(model.input)
    return [tensor.name for tensor in model.inputs]


def graph_signature(model: keras.Model) -> inspect.Signature:
    """Several inputs by name, which also tells a list of inputs from a list of batches."""
    names = _graph_names(model)
    if len(names) < 2 or any(not name.isidentifier() or keyword.iskeyword(name) for name in names):
        return ANY_INPUTS
    optional = any(
        isinstance(one, keras.layers.InputLayer) and one.optional for one in model.layers
    )
    default = None if optional else _P.empty
    return inspect.Signature([_P(n, _P.POSITIONAL_OR_KEYWORD, default=default) for n in names])


def graph_inputs(model: keras.Model, x: Any) -> Any:
    """Inputs in the structure that a functional model was made with."""
    expected, names = model.input, _graph_names(model)
    if isinstance(x, Mapping):
        if unknown := [key for key in x if key not in names]:
            raise ValueError(
                f"x has the key {unknown[0]!r}, which matches no input of the Keras model."
                f"{suggestion(unknown[0], names)} Its inputs are: {listing(names)}."
            )
        # Keras names any input that is left as None and is not optional.
        if isinstance(expected, Mapping):
            return {name: x.get(name) for name in names}
        return keras.tree.pack_sequence_as(expected, [x.get(name) for name in names])
    if isinstance(expected, Mapping) and len(names) > 1:
        raise ValueError(
            f"The Keras model takes its inputs by name, but got a {type(x).__name__}. "
            f"Pass a dict with the keys {listing(names)}."
        )
    leaves = keras.tree.flatten(x)
    if len(leaves) != len(model.inputs):
        raise ValueError(
            f"The Keras model takes {len(model.inputs)} inputs ({listing(names)}), but got "
            f"{len(leaves)}. Pass them as a tuple or a dict."
        )
    return keras.tree.pack_sequence_as(expected, leaves)


def input_shapes(model: keras.Layer) -> Shapes:
    """One row of the inputs that a model was made with. None if it has none, or a size is open."""
    is_graph = isinstance(model, keras.Function | keras.Sequential) and hasattr(model, "inputs")
    if not is_graph or any(None in tensor.shape[1:] for tensor in model.inputs):
        return None
    shapes = [jax.ShapeDtypeStruct((t.shape[0] or 1, *t.shape[1:]), t.dtype) for t in model.inputs]
    if isinstance(model, keras.Function) and isinstance(model.input, Mapping):
        return keras.tree.pack_sequence_as(dict(model.input), shapes)
    return shapes[0] if len(shapes) == 1 else tuple(shapes)


class KerasFiles(ForeignFiles):
    def write(self, module: keras.Model, path: Path) -> None:
        (module.save_weights if path.name.endswith(".weights.h5") else module.save)(str(path))

    def read(self, module: keras.Model, path: Path) -> Weights:
        module.load_weights(str(path))
        params, states = ({p: weight.value for p, weight in part.items()} for part in split(module))
        return nested(params), nested(states)


class KerasAdapter(Backend):
    """`params` holds the trainable weights and `states` the others, by layer and weight name.

    Each call works on its own copy of the layers, so Keras is free to write on them.
    """

    _followed: list[bool | None] | None = None  # The user's `trainable`s, when ours were alike.

    def __init__(self, model: keras.Layer) -> None:
        require_jax()
        super().__init__(f"Keras layer {model.name!r}")
        self._model, self._original = with_own_arrays(Copy(model)), Original(model)
        self._compiled = Compiled(self._model, model, self._original)
        self._builds: Builds[keras.Layer] = Builds()
        self._built = is_built(self._model)
        self._constraints, self._overwritten = _constraints(self._model), _overwritten(self._model)
        compile.reset_trackers(self._model)

    def __getstate__(self) -> dict[str, Any]:
        """Note the names that the user chose, which `is_written_out` cannot tell after a load."""
        names = [layer.name for layer in layers_of(self._model)]
        return super().__getstate__() | {"chosen": set(filter(is_written_out, names))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        chosen = state.pop("chosen")
        vars(self).update(state)
        self._overwritten = _overwritten(self._model)
        for layer in layers_of(self._model):  # Chosen names are interned again, and no others.
            layer.name = sys.intern(layer.name) if layer.name in chosen else f"_{layer.name}"[1:]
        self._builds.make_again(self._template)

    def to_module(self, params: Params, states: States) -> keras.Layer:
        def fill(template: keras.Layer) -> keras.Layer:
            own = Copy(template)
            with outside_scope():
                for variable, value in _assignments(own.root, params, states):
                    if is_narrow(variable.value) and value.dtype == jnp.float32:
                        _widen(own.root, variable)
                    variable.assign(jnp.asarray(value, variable.dtype))
                for variable in own.parts:
                    if isinstance(variable, keras.Variable) and not has_value(variable):
                        variable.assign(variable.value)
            refresh_normalization(own.root)
            return with_own_arrays(own)

        return fill(self._model) if self._built else self._builds.fill(fill)

    def initial_weights(self) -> Weights | None:
        if not self._built:
            return None
        params, states = split(self._model)
        return jax.tree.map(lambda weight: strong(weight.value), (nested(params), nested(states)))

    def input_signature(self) -> inspect.Signature:
        own = self._injector.inputs()
        if self._calling.method is None and isinstance(self._model, keras.Function):
            return graph_signature(self._model)
        if self._calling.method is None and isinstance(self._model, keras.Sequential):
            return ANY_INPUTS
        return own

    def _forward(self) -> Callable[..., Any]:
        method = self._method_of(self._model)
        return method.call if isinstance(method, keras.Layer) else method

    @property
    def _has_variables(self) -> bool:
        """Whether the model came built, or we have built it for some inputs."""
        return self._built or bool(self._builds)

    def _info(self) -> ModuleInfo:
        compiled = self._compiled
        always = (
            super()
            ._info()
            .replace(
                origins=lambda params: self._original.origins,
                frozen=self._frozen,
                lends_itself=self._has_variables,
                read=compiled.read,
                constraints=self._constraints,
                is_overwritten=self._overwritten.__contains__,
                describes_outputs=True,
                link=self._link,
                build=self._build_alike,
                files=KerasFiles() if isinstance(self._model, keras.Model) else None,
            )
        )
        if self._calling.method is not None:  # What it was compiled with is meant for `call`.
            return always
        return always.replace(
            compiled=compiled.options,
            inputs=input_shapes(self._model),
            output_names=compiled.output_names,
            skipped=compiled.skipped,
        )

    def _link(self, module: Any) -> LinkedModel | None:
        return LinkedModel(module) if is_compiled(module) else None

    def _build_alike(self, model: keras.Model) -> None:
        if self._builds and len(weight_paths(model)) < len(weight_paths(self._latest())):
            build(model, self._builds.inputs[-1], functools.partial(self._call_of, model))
            for variable in (*model.variables, *model.metrics_variables):
                if not has_value(variable):
                    variable.assign(variable.value)

    def _refrozen(self, params: Params, states: States) -> Refrozen:
        trainable = self._original.trainable()
        if trainable == self._followed or not self._original.differs_from(self._model):
            self._followed = trainable
            return self, params, states
        other = copy.copy(self)
        other._followed = trainable  # noqa: SLF001
        other._model = self._original.frozen_alike(self._model)  # noqa: SLF001
        other._builds = self._builds.map(self._original.frozen_alike)  # noqa: SLF001
        if not self._has_variables:
            return other, params, states
        values = by_path(params) | by_path(states)
        params, states = (
            nested({path: values[join(*path)] for path in part if join(*path) in values})
            for part in split(other._latest())  # noqa: SLF001
        )
        return other, params, states

    def _frozen(self, params: Params) -> set[str]:
        """The states that would be params but for `trainable = False`."""
        if not self._has_variables:
            return set()
        model = self._latest()
        trainable = {id(w) for layer in layers_of(model) for w in made_trainable(layer)}
        return {join(*path) for path, weight in split(model)[1].items() if id(weight) in trainable}

    def _init(self, request: Request) -> OutputStates:
        template = self._template(request)
        params, states = starting_weights(template, request.rng, self._calling.own_seeds)
        out = self._apply(params, states, request._replace(initializing=False))
        return out._replace(states=states)

    def _apply(self, params: Params, states: States, request: Request) -> OutputStates:
        return self._run(Copy(self._template(request)).root, params, states, request)

    def _layer_outputs(self, params: Params, states: States, request: Request) -> LayerOutputs:
        model, recorder = Copy(self._template(request)).root, Recorder()

        def recording(path: str, method: Callable[..., Any]) -> Callable[..., Any]:
            def record(*args: PyTree, **kwargs: PyTree) -> Any:
                output = method(*args, **kwargs)
                recorder.record(path, output)
                return output

            return record

        for path, layer in layer_paths(model).items():
            layer.call = recording(join(*path), layer.call)
        self._run(model, params, states, request)
        return recorder.outputs()

    def _run(self, model: Any, params: Params, states: States, request: Request) -> OutputStates:
        if dtype := half_precision(params, split(model)[0], (request.args, request.kwargs)):
            compute_in(model, dtype)
        set_modes(model, self._modes(request.training, params, request.held))
        values = _assignments(model, params, states)
        weights = {id(weight) for weight in model.weights}
        seeds = [variable for variable in model.variables if id(variable) not in weights]
        values += [(seed, seed_state(request.rng, f"seed {i}")) for i, seed in enumerate(seeds)]
        with keras.StatelessScope(values, collect_losses=True, initialize_variables=False) as scope:
            refresh_normalization(model)
            layer, args, kwargs = self._call_of(
                model, request._replace(rng=seed_state(request.rng, ""))
            )
            preds = layer(*args, **kwargs)
            compile.report(model, preds, scope, self._calling.seen)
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
            args, kwargs = ((args[0],), kwargs) if args else ((kwargs,), {})
            args = (graph_inputs(layer, args[0]),)
        args, kwargs = request._replace(args=args, kwargs=kwargs).bind(
            self._injector, rng=request.rng
        )
        layer = layer if isinstance(layer, keras.Layer) else MethodLayer(layer)
        # Keras hands `training` to each layer.
        return layer, args, {"training": request.training, **kwargs}

    def _template(self, request: Request) -> keras.Layer:
        """The model, built for these inputs. Weights that the build adds have no value yet."""
        if self._built or self._calling.is_side_call or self._calling.borrower:
            return self._latest()
        inputs = request.args, request.kwargs
        return self._builds.get(inputs, lambda: self._build(*inputs))

    def _latest(self) -> keras.Layer:
        return self._model if self._built else self._builds.latest()

    def _build(self, args: Args, kwargs: Kwargs) -> keras.Layer:
        model = Copy(self._model).root
        build(model, (args, kwargs), functools.partial(self._call_of, model))
        self._constraints.update(_constraints(model))
        self._overwritten.update(_overwritten(model))
        return model


def _assignments(model: keras.Layer, params: Params, states: States) -> list[tuple[Any, Any]]:
    trained, others = split(model)
    values = matched("params", params, trained) | matched("states", states, others)
    return [(weight, values[path]) for path, weight in (trained | others).items()]


def _overwritten(model: keras.Layer) -> set[str]:
    return {join(*p) for p, weight in split(model)[0].items() if weight.overwrite_with_gradient}


def _widen(model: keras.Layer, variable: keras.Variable) -> None:
    """Let a weight hold float32, as a merged LoRA matrix may. Its layer would cast it back."""
    set_dtype(variable, "float32")
    holders = (layer for layer in layers_of(model) if any(w is variable for w in layer.weights))
    [*holders][-1].dtype_policy = "float32"


def _constraints(model: keras.Layer) -> dict[str, keras.constraints.Constraint]:
    weights = (item for part in split(model) for item in part.items())
    return {join(*path): weight.constraint for path, weight in weights if weight.constraint}
