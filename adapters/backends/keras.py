"""Keras 3, on its JAX backend."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import keras

from adapters._core import added
from adapters._core.batch import input_names
from adapters._core.calling import Modes
from adapters._core.contract import LayerOutputs, OutputStates, Weights
from adapters._core.errors import listing, warn
from adapters._core.flags import Flags, from_framework, parts
from adapters._core.injection import Args, Kwargs, Request
from adapters._core.keys import named_key
from adapters._core.paths import join
from adapters._core.ties import Origin
from adapters._core.trees import Params, PyTree, States, cast_like, strong
from adapters.backends._base import Backend
from adapters.backends._keras_building import build, is_built
from adapters.backends._keras_graph import Copy, layer_paths, weight_paths
from adapters.backends._keras_inputs import WHOLE, graph_inputs, graph_signature
from adapters.backends._layers import Recorder
from adapters.backends._told import Told, told
from adapters.backends._weights import Builds, Path, half_precision, matched, nested


class KerasAdapter(Backend):
    """`params` holds the trainable weights and `states` the others, by layer and weight name.

    Each call works on its own copy of the layers, so Keras is free to write on them.
    """

    def __init__(self, model: keras.Layer) -> None:
        if keras.backend.backend() != "jax":
            raise RuntimeError(
                f"Keras is running on its {keras.backend.backend()!r} backend, but only 'jax' can "
                'be adapted. Set os.environ["KERAS_BACKEND"] = "jax" before the first import of '
                "keras, and restart Python."
            )
        super().__init__(f"Keras layer {model.name!r}")
        self._model = _with_own_arrays(Copy(model))
        # A variable has one weak reference, which tells it apart without keeping its array alive.
        self._held = {join(*p): Origin(weakref.ref(w)) for p, w in weight_paths(model).items()}
        self._builds: Builds[keras.Layer] = Builds()
        self._built = is_built(self._model)
        if self._built:
            _warn_of_constraints(self._model)

    def to_module(self, params: Params, states: States) -> keras.Layer:
        def fill(template: keras.Layer) -> keras.Layer:
            copy = Copy(template)
            for variable, value in _assignments(copy.model, params, states):
                variable._value = jnp.asarray(value, variable.dtype)
            for variable in copy.parts:
                if isinstance(variable, keras.Variable) and variable._value is None:
                    variable._deferred_initialize()
            _refresh(copy.model)
            return _with_own_arrays(copy)

        return fill(self._model) if self._built else self._builds.fill(fill)

    def initial_weights(self) -> Weights | None:
        if not self._built:
            return None
        params, states = _split(self._model)
        return jax.tree.map(lambda weight: strong(weight.value), (nested(params), nested(states)))

    def input_signature(self) -> inspect.Signature:
        own = self._injector.inputs()
        if self._calling.method is None and isinstance(self._model, keras.Function):
            return graph_signature(self._model)
        if self._calling.method is None and isinstance(self._model, keras.Sequential):
            return WHOLE
        return own

    def _forward(self) -> Callable[..., Any]:
        method = self._method_of(self._model)
        return method.call if isinstance(method, keras.Layer) else method

    def _lends_itself(self) -> bool:
        return self._built or bool(self._builds)

    def _origins(self, params: Params) -> dict[str, Origin]:
        return self._held

    def _frozen(self, params: Params) -> set[str]:
        """`trainable = False` makes states of a layer's params."""
        if not self._lends_itself():
            return set()
        model = self._model if self._built else self._builds.fill(lambda latest: latest)
        once = {id(w) for layer in model._flatten_layers() for w in layer._trainable_variables}
        return {join(*path) for path, weight in _split(model)[1].items() if id(weight) in once}

    def _init(self, request: Request) -> OutputStates:
        params, states = _starting_weights(self._template(request), request.rng)
        out = self._apply(params, states, request._replace(initializing=False))
        return out._replace(states=states)

    def _apply(self, params: Params, states: States, request: Request) -> OutputStates:
        return self._run(Copy(self._template(request)).model, params, states, request)

    def _layer_outputs(self, params: Params, states: States, request: Request) -> LayerOutputs:
        model, recorder = Copy(self._template(request)).model, Recorder()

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
        if dtype := half_precision(params, _split(model)[0], (request.args, request.kwargs)):
            _compute_in(model, dtype)
        _set_modes(model, self._modes(request.training, params))
        values = _assignments(model, params, states)
        weights = {id(weight) for weight in model.weights}
        seeds = [variable for variable in model.variables if id(variable) not in weights]
        values += [(seed, _seed(request.rng, f"seed {i}")) for i, seed in enumerate(seeds)]
        with keras.StatelessScope(values, collect_losses=True, initialize_variables=False) as scope:
            _refresh(model)
            layer, args, kwargs = self._call_of(model, request._replace(rng=_seed(request.rng, "")))
            preds = layer(*args, **kwargs)
        regularized = [weight for weight in model.trainable_weights if weight.regularizer]
        losses = scope.losses + [w.regularizer(scope.get_current_value(w)) for w in regularized]
        if losses:
            added.add_loss("regularization", sum(jnp.sum(loss, dtype=float) for loss in losses))
        new = {path: scope.get_current_value(weight) for path, weight in _split(model)[1].items()}
        return OutputStates(preds, params, cast_like(nested(new), states))

    def _call_of(self, model: keras.Layer, request: Request) -> tuple[keras.Layer, Args, Kwargs]:
        """What to call, and its arguments. Several inputs go in one, unless it names them."""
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
        layer = layer if isinstance(layer, keras.Layer) else _Method(layer)
        return (
            layer,
            args,
            {"training": request.training, **kwargs},
        )  # Keras hands it to each layer.

    def _template(self, request: Request) -> keras.Layer:
        """The model, built for these inputs. Weights that the build adds have no value yet."""
        if self._built or self._calling.aside or self._calling.borrower:
            return self._model if self._built else self._builds.fill(lambda latest: latest)
        inputs = request.args, request.kwargs
        return self._builds.get(inputs, lambda: self._build(*inputs))

    def _build(self, args: Args, kwargs: Kwargs) -> keras.Layer:
        model = Copy(self._model).model
        build(model, (args, kwargs), functools.partial(self._call_of, model))
        _warn_of_constraints(model)
        return model


class _Method(keras.Layer):
    """A method as a layer: only within a layer's call does Keras hand `training` to the others."""

    def __init__(self, method: Callable[..., Any]) -> None:
        super().__init__(name="method", autocast=False)
        self._method, self.built, self._allow_non_tensor_positional_args = method, True, True

    def call(self, *args: PyTree, training: bool = False, **kwargs: PyTree) -> Any:
        asks = "training" in inspect.signature(self._method).parameters
        return self._method(*args, **kwargs, **{"training": training} if asks else {})


def _set_modes(model: keras.Layer, modes: Modes) -> None:
    """Keras passes `training` on by itself. This reaches users' own flags, and resting layers."""
    for names, layer in layer_paths(model).items():
        path, is_users = join(*names), not from_framework(type(layer))
        if is_users and (mode := modes.of(path)) is not None:
            public = {name: value for name, value in parts(layer).items() if name[0] != "_"}
            Flags(modes.calling, mode).set(layer, public)
        if (modes.forced(path) or is_users) and (tell := told(modes, path, type(layer).call)):
            layer.call = functools.partial(_call_told, tell, layer.call)


def _call_told(tell: Told, call: Callable[..., Any], /, *args: PyTree, **kwargs: PyTree) -> Any:
    args, kwargs = tell.arguments(call, args, kwargs)
    return call(*args, **kwargs)


def _with_own_arrays(copy: Copy) -> keras.Layer:
    """Keras's `fit` deletes the arrays of the model that it trains, so none may be shared."""
    with jax.core.eval_context():
        for part in copy.parts:
            if isinstance(part, keras.Variable) and part._value is not None:
                part._value = jnp.array(part._value)
    return copy.model


def _warn_of_constraints(model: keras.Layer) -> None:
    if paths := [join(*path) for path, weight in _split(model)[0].items() if weight.constraint]:
        warn(
            f"The Keras constraints on {listing(paths)} have no effect, because Keras applies "
            "them in its own optimizers. Chain a projection onto your Optax optimizer instead."
        )


def _split(model: keras.Layer) -> tuple[dict[Path, Any], dict[Path, Any]]:
    """The weights that are trained, and the others."""
    trainable = {id(weight) for weight in model.trainable_weights}
    params: dict[Path, Any] = {}
    states: dict[Path, Any] = {}
    for path, weight in weight_paths(model).items():
        (params if id(weight) in trainable else states)[path] = weight
    return params, states


def _assignments(model: keras.Layer, params: Params, states: States) -> list[tuple[Any, Any]]:
    trained, others = _split(model)
    values = matched("params", params, trained) | matched("states", states, others)
    return [(weight, values[path]) for path, weight in (trained | others).items()]


def _seed(rng: jax.Array, name: str) -> jax.Array:
    """A state for a Keras seed generator, which is also a raw JAX key."""
    return jax.random.bits(named_key(rng, name), (2,), jnp.uint32)


def _starting_weights(template: keras.Layer, rng: jax.Array) -> Weights:
    copy = Copy(template)
    with jax.core.eval_context():
        generator = keras.random.SeedGenerator(0, name="init")
    # An initializer with no seed drew one from Python's global state when it was made.
    for part in copy.parts:
        if isinstance(part, keras.Initializer) and getattr(part, "_init_seed", 0) is None:
            part.seed = generator

    def value(path: Path, weight: keras.Variable) -> jax.Array:
        seed = generator.state, _seed(rng, join(*path))
        with keras.StatelessScope([seed], initialize_variables=False):
            return strong(jnp.asarray(weight.value, weight.dtype))

    params, states = ({p: value(p, w) for p, w in part.items()} for part in _split(copy.model))
    return nested(params), nested(states)


def _refresh(model: keras.Layer) -> None:
    """Normalization computes with a copy of its weights, made when it last adapted."""
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()


def _compute_in(model: keras.Layer, dtype: str) -> None:
    """A layer casts all that it is given to its own policy, which would undo a cast to 16 bits."""
    for layer in model._flatten_layers():
        # A graph holds token ids as float32, which a container must not round.
        container = isinstance(layer, keras.Function | keras.Sequential)
        if layer.dtype_policy.name == "float32" and not container:
            layer.dtype_policy = f"mixed_{dtype}"
