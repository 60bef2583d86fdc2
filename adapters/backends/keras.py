"""Keras 3, on its JAX backend."""

import contextlib
import inspect
import keyword
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import keras
from keras.src.backend.common import global_state

from adapters._core import added
from adapters._core.batch import input_names
from adapters._core.contract import Adapter, Call, LayerOutputs, OutputStates, Weights
from adapters._core.errors import listing, suggestion, warn
from adapters._core.injection import Args, Injector, Kwargs, Request
from adapters._core.keys import named_key
from adapters._core.paths import join
from adapters._core.trees import Params, PyTree, States, cast_like, strong
from adapters.backends._keras_graph import Copy, layer_paths, weight_paths
from adapters.backends._layers import Recorder
from adapters.backends._weights import Builds, Path, half_precision, matched, nested

_P = inspect.Parameter
_WHOLE = inspect.Signature([_P("inputs", _P.VAR_POSITIONAL)])
"""A signature under which a dict of inputs is passed whole."""


class KerasAdapter(Adapter):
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
        self._model = _with_own_arrays(Copy(model))
        self._injector = Injector(self._model.call, f"Keras layer {model.name!r}")
        self._builds: Builds[keras.Layer] = Builds()
        self._built = _is_built(self._model)
        if self._built:
            _warn_of_constraints(self._model)

    def init(self, rng: jax.Array) -> Call:
        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            params, states = _starting_weights(self._template(args, kwargs), rng)
            return self.apply(params, states, False, rng)(*args, **kwargs)._replace(states=states)

        return call

    def apply(self, params: Params, states: States, training: bool, rng: jax.Array) -> Call:
        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            model = Copy(self._template(args, kwargs)).model
            return self._run(model, params, states, Request(args, kwargs, training, rng))

        return call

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
        if isinstance(self._model, keras.Function):
            return _graph_signature(self._model)
        if isinstance(self._model, keras.Sequential):
            return _WHOLE
        return self._injector.inputs()

    def layer_outputs(self, params: Params, states: States) -> Callable[..., LayerOutputs]:
        def call(*args: PyTree, **kwargs: PyTree) -> LayerOutputs:
            model = Copy(self._template(args, kwargs)).model
            recorder = Recorder()

            def recording(path: str, method: Callable[..., Any]) -> Callable[..., Any]:
                def record(*args: PyTree, **kwargs: PyTree) -> Any:
                    output = method(*args, **kwargs)
                    recorder.record(path, output)
                    return output

                return record

            for path, layer in layer_paths(model).items():
                layer.call = recording(join(*path), layer.call)
            self._run(model, params, states, Request(args, kwargs, False, jax.random.key(0)))
            return recorder.outputs()

        return call

    def _run(self, model: Any, params: Params, states: States, request: Request) -> OutputStates:
        if dtype := half_precision(params, _split(model)[0], (request.args, request.kwargs)):
            _compute_in(model, dtype)
        args, kwargs = self._arguments(request._replace(rng=_seed(request.rng, "")))
        values = _assignments(model, params, states)
        weights = {id(weight) for weight in model.weights}
        seeds = [variable for variable in model.variables if id(variable) not in weights]
        values += [(seed, _seed(request.rng, f"seed {i}")) for i, seed in enumerate(seeds)]
        with keras.StatelessScope(values, collect_losses=True, initialize_variables=False) as scope:
            _refresh(model)
            preds = model(*args, **kwargs)
        regularized = [weight for weight in model.trainable_weights if weight.regularizer]
        losses = scope.losses + [w.regularizer(scope.get_current_value(w)) for w in regularized]
        if losses:
            added.add_loss("regularization", sum(jnp.sum(loss, dtype=float) for loss in losses))
        new = {path: scope.get_current_value(weight) for path, weight in _split(model)[1].items()}
        return OutputStates(preds, params, cast_like(nested(new), states))

    def _arguments(self, request: Request) -> tuple[Args, Kwargs]:
        """The inputs as Keras wants them: several in one argument, unless `call` names them."""
        signature, args, kwargs = self._injector.inputs(), request.args, request.kwargs
        names = [name for name in input_names(signature)[0] if name != "mask"]
        spreads = any(p.kind is _P.VAR_POSITIONAL for p in signature.parameters.values())
        if len(args) > 1 and len(names) == 1 and not spreads:
            args = (args,)
        if isinstance(self._model, keras.Function):
            args, kwargs = ((args[0],), kwargs) if args else ((kwargs,), {})
            args = (_graph_inputs(self._model, args[0]),)
        request = request._replace(args=args, kwargs=kwargs)
        args, kwargs = request.bind(self._injector, rng=request.rng)
        return args, {"training": request.training, **kwargs}  # Keras hands it to every layer.

    def _template(self, args: Args, kwargs: Kwargs) -> keras.Layer:
        """The model, built for these inputs. Weights that the build adds have no value yet."""
        if self._built:
            return self._model
        return self._builds.get((args, kwargs), lambda: self._build(args, kwargs))

    def _build(self, args: Args, kwargs: Kwargs) -> keras.Layer:
        def symbolic(array: Any) -> keras.KerasTensor:
            # An exported function's batch size is a symbol, which Keras spells None.
            shape = [size if isinstance(size, int) else None for size in jnp.shape(array)]
            return keras.KerasTensor(shape, jnp.result_type(array).name)

        model = Copy(self._model).model
        args, kwargs = jax.tree.map(symbolic, (args, kwargs))
        rng = keras.KerasTensor((2,), "uint32")
        with _building() as scope:
            given, named = self._arguments(Request(args, kwargs, True, rng, True))
            model(*given, **named)
            for training in (True, False):  # Each mode may use layers that the other does not.
                if not _is_built(model):
                    given, named = self._arguments(Request(args, kwargs, training, rng, True))
                    keras.Operation.compute_output_spec(_Traced(model), *given, **named)
        for weight in model.weights:
            if (assigned := scope.get_current_value(weight)) is not None:
                weight._value = assigned
        _warn_of_constraints(model)
        return model


class _Traced(keras.Operation):
    """Makes Keras trace a layer's call, even where it could work out the shapes without."""

    def __init__(self, layer: keras.Layer) -> None:
        super().__init__(name=layer.name)
        self.call = layer.__call__


@contextlib.contextmanager
def _building() -> Iterator[keras.StatelessScope]:
    """Outside any JAX trace, where new weights get no value and `add_loss` does nothing."""
    # Keras would give the weights on this list a value when some later scope of its own ends.
    waiting = global_state.get_global_attribute("uninitialized_variables")
    global_state.set_global_attribute("uninitialized_variables", [])
    try:
        with (
            jax.core.eval_context(),
            added.suspended(),
            keras.StatelessScope(initialize_variables=False) as scope,
        ):
            yield scope
    finally:
        global_state.set_global_attribute("uninitialized_variables", waiting)


def _is_built(model: keras.Layer) -> bool:
    return all(layer.built for layer in model._flatten_layers())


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


def _graph_names(model: keras.Model) -> list[str]:
    if isinstance(model.input, Mapping):
        return list(model.input)
    return [tensor.name for tensor in model.inputs]


def _graph_signature(model: keras.Model) -> inspect.Signature:
    """Several inputs by name, which also tells a list of inputs from a list of batches."""
    names = _graph_names(model)
    if len(names) < 2 or any(not name.isidentifier() or keyword.iskeyword(name) for name in names):
        return _WHOLE
    optional = any(getattr(t._keras_history.operation, "optional", False) for t in model.inputs)
    default = None if optional else _P.empty
    return inspect.Signature([_P(n, _P.POSITIONAL_OR_KEYWORD, default=default) for n in names])


def _graph_inputs(model: keras.Model, x: Any) -> Any:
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
