"""Keras's optimizers, with Optax's interface, for the params of any backend."""

import collections
import contextlib
import copy
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import keras
import numpy as np

from adapters._core.foreign import ForeignOptimizer
from adapters._core.paths import by_path, join, replace_by_path, unused_name
from adapters._core.trees import Params, PyTree
from adapters.backends.keras import private_api
from adapters.backends.keras.copies import Copy, require_jax, weight_paths


class _Name(str):
    """Each is an object of its own, so a variable that is named after a weight shows which."""


def weight_like(path: str, value: jax.Array) -> keras.Variable:
    """A variable with this path in Keras, by which some optimizers choose what to do with it."""
    *scopes, name = filter(None, (path or "weight").split("/"))
    with contextlib.ExitStack() as stack:
        for scope in scopes:
            stack.enter_context(keras.name_scope(scope))
        return keras.Variable(value, name=_Name(name))


def build(optimizer: keras.Optimizer, weights: Mapping[str, keras.Variable]) -> dict[str, PyTree]:
    """Build an optimizer, and return its variables in the layout of the saved state.

    "slots" has those that belong to a weight, by their name and then its path, so they are sharded
    as it is. A learning rate is under "hyperparams", as in Optax. "variables" lists the others.
    """
    paths, add = {id(w): path for path, w in weights.items()}, optimizer.add_variable_from_reference
    slots: dict[str, dict[str, keras.Variable]] = {}

    def add_slot(reference_variable: Any, name: str | None = None, *args: Any, **more: Any) -> Any:
        slot = add(reference_variable, name, *args, **more)
        if (path := paths.get(id(reference_variable))) is not None:
            taken = [other for other in slots if path in slots[other]]
            slots.setdefault(unused_name(name or "slot", taken), {})[path] = slot
        return slot

    optimizer.add_variable_from_reference = add_slot
    optimizer.build(list(weights.values()))
    optimizer.built = True
    del optimizer.add_variable_from_reference
    layout: dict[str, PyTree] = {"slots": slots}
    if isinstance(rate := getattr(optimizer, "learning_rate", None), keras.Variable):
        layout["hyperparams"] = {"learning_rate": rate}
    placed = set(map(id, jax.tree.leaves(layout)))
    return layout | {"variables": [v for v in optimizer.variables if id(v) not in placed]}


def by_owner(
    variables: list[keras.Variable], weights: Mapping[str, keras.Variable]
) -> dict[tuple[str | None, int], keras.Variable]:
    """Variables that are no slots, by the path of the weight that each is named after, if any."""
    owners = {id(weight.name): path for path, weight in weights.items()}
    counts: collections.Counter[str | None] = collections.Counter()
    found = {}
    for variable in variables:
        counts[owner := owners.get(id(variable.name))] += 1
        found[owner, counts[owner]] = variable
    return found


def unbuilt(optimizer: keras.Optimizer) -> keras.Optimizer:
    """A copy as it was before its first step, apart from the learning rate."""
    result, trial = Copy(optimizer), Copy(optimizer)
    pairs = zip(result.parts, trial.parts, strict=True)
    built = [pair for pair in pairs if isinstance(pair[0], keras.Optimizer) and pair[0].built]
    if not built:
        return result.root
    for ours, twice_built in built:
        ours.built = twice_built.built = False
    jax.eval_shape(lambda: trial.root.build(private_api.built_for(trial.root)))
    for ours, twice_built in built:  # A second build has shown how many variables one makes.
        variables = private_api.own_variables(ours)
        made = len(private_api.own_variables(twice_built)) - len(variables)
        private_api.forget(ours, variables[len(variables) - made :])
        variables[0].assign(0)
    return result.root


class Rate(keras.Variable):
    """A variable with the present learning rate, which calls `on_change` when it is assigned."""

    def __init__(self, value: float, on_change: Callable[[float], None]) -> None:
        super().__init__(value, dtype="float32", trainable=False, name="learning_rate")
        self._on_change = on_change

    def assign(self, value: Any) -> jax.Array:
        assigned = super().assign(value)
        self._on_change(float(assigned))
        return assigned


class OptimizerView:
    """What a Keras callback sees of any optimizer."""

    def __init__(self, model: Any) -> None:
        self._model = model

    @property
    def learning_rate(self) -> Rate:
        return Rate(exposed_rate(self._model), lambda new: setattr(self, "learning_rate", new))

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self._model.learning_rate = float(value)

    @property
    def iterations(self) -> keras.Variable:
        return keras.Variable(self._model.step, dtype="int32", trainable=False, name="iteration")


def exposed_rate(model: Any) -> float:
    if not isinstance(rate := model.learning_rate, float):
        raise TypeError(
            "Keras's callbacks need one learning rate to read and set, and this optimizer exposes "
            f"{'none' if rate is None else 'several'}. Give it by its name, such as 'adam', or "
            "as optax.inject_hyperparams(optax.adam)(1e-3). For several, use the "
            "ReduceLROnPlateau or LearningRateScheduler of adapters.callbacks."
        )
    return rate


Variables: TypeAlias = dict[str, keras.Variable]


def translate_optimizer(given: Any, weights: Mapping[str, keras.Variable] | None = None) -> Any:
    return KerasOptimizer(given, weights or {}) if isinstance(given, keras.Optimizer) else given


class _Weight(NamedTuple):
    """What an optimizer would have seen of one of the user's own variables."""

    path: str
    decays: bool = True
    overwritten: bool = False


class _Trained(NamedTuple):
    """The paths that an optimizer was built for, and the values of its variables."""

    paths: list[str]
    values: list[jax.Array]


class _Built(NamedTuple):
    optimizer: keras.Optimizer
    weights: Variables
    layout: dict[str, PyTree]

    def holding(self, state: PyTree) -> Self:
        own = {key: state[key] for key in self.layout}
        jax.tree.map(lambda variable, value: variable.assign(value), self.layout, own)
        return self

    def others(self) -> dict[tuple[str | None, int], keras.Variable]:
        return by_owner(self.layout["variables"], self.weights)


class KerasOptimizer(ForeignOptimizer):
    """Each trace builds a copy of the user's object, and lets Keras assign to its variables.

    `weights` are the variables of the user's Keras model by path, if it is one. The state starts
    from that of `resumed.optimizer`, if Keras has trained or loaded that model.
    """

    def __init__(
        self,
        given: keras.Optimizer,
        weights: Mapping[str, keras.Variable],
        resumed: keras.Model | None = None,
    ) -> None:
        require_jax()
        inner = without_loss_scale(given)
        self._optimizer, self.finishes = unbuilt(inner), inner.use_ema
        self.scales_loss = inner is not given or inner.loss_scale_factor is not None
        self._optimizer.loss_scale_factor = None
        for variable in self._optimizer.variables:  # Keras's `fit` would delete a shared array.
            variable.assign(np.array(variable))
        ids, self._undecayed_names = private_api.decay_exclusions(inner)
        if ids and not ids & set(map(id, weights.values())):
            raise ValueError(
                "The optimizer excludes variables from weight decay that are not those of the "
                "wrapped Keras model, so they would decay. Exclude them by var_names= instead."
            )
        self._weights = {
            path: _Weight(weight.path, id(weight) not in ids, weight.overwrite_with_gradient)
            for path, weight in weights.items()
        }
        self._trained = None if resumed is None else _trained_state(resumed)
        self._source: weakref.ref[keras.Optimizer] | None = weakref.ref(inner)
        self._seen = _progress(inner)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_source": None}

    def __repr__(self) -> str:
        return type(self._optimizer).__name__

    def init(self, params: Params) -> PyTree:
        values, trained = by_path(params), self._trained
        state = self._state(self._built(self._variables(values)))
        if trained is None or sorted(trained.paths) != sorted(values):
            return state
        if (places := self.places({path: values[path] for path in trained.paths})) is None:
            raise ValueError(
                f"The state that Keras has trained in {self!r} cannot be carried over, because "
                "some of its arrays do not say which weight they are for. Make those with "
                "add_variable_from_reference, or compile the model with a new optimizer."
            )
        resumed = dict(zip(places, map(jnp.asarray, trained.values), strict=True))
        resumed.pop("hyperparams/learning_rate", None)
        return replace_by_path(state, resumed)

    def places(self, weights: Mapping[str, Any]) -> list[str] | None:
        """For the variables of an optimizer that is built for these weights, our state's paths.

        Keras builds in the model's order, and we in that of the paths. The result is None if some
        array does not show which weight it is for.
        """
        found: list[str] = []

        def compare(values: dict[str, jax.Array]) -> None:
            ours, theirs = (self._built(self._variables(values, o)) for o in (None, list(weights)))
            alike = ours.others()
            if not any(one.shape for (owner, _), one in alike.items() if owner is None):
                layout = theirs.layout | {"variables": list(map(theirs.others().get, alike))}
                paths = {id(variable): path for path, variable in by_path(layout).items()}
                found.extend(paths[id(variable)] for variable in theirs.optimizer.variables)

        shapes = {path: jax.ShapeDtypeStruct(w.shape, w.dtype) for path, w in weights.items()}
        jax.eval_shape(compare, shapes)
        return found or None

    def is_from(self, optimizer: keras.Optimizer | None) -> bool:
        """Whether this stands for that object of the user's."""
        source = self._source and self._source()
        return source is not None and source is without_loss_scale(optimizer)

    def update(self, grads: Params, state: PyTree, params: Params) -> tuple[Params, PyTree]:
        built, given = self._built(self._variables(by_path(params))).holding(state), by_path(grads)
        scheduled = _scheduled_rate(built)
        built.optimizer.apply([given[path] for path in built.weights], [*built.weights.values()])
        changes = jax.tree.map(jnp.subtract, _values(built, params), params)
        return changes, self._state(built) | scheduled

    def finished(self, state: PyTree, params: Params) -> Params:
        built = self._built(self._variables(by_path(params))).holding(state)
        built.optimizer.finalize_variable_values(list(built.weights.values()))
        has_stepped = built.optimizer.iterations > 0  # Before that, the average is all zeros.
        return jax.tree.map(
            lambda *both: jnp.where(has_stepped, *both), _values(built, params), params
        )

    def assigned_rate(self) -> float | None:
        if self._source is None or (source := self._source()) is None:
            return None
        (steps, rate), self._seen = self._seen, _progress(source)
        # If Keras has trained with it since, then it was that run which changed the rate.
        return self._seen[1] if self._seen[0] == steps and self._seen[1] != rate else None

    def of_model(self, model: Any) -> "ModelsOptimizer":
        return ModelsOptimizer(self, model)

    def hand_to(self, module: Any, state: PyTree) -> None:
        if not (isinstance(module, keras.Model) and module.compiled) or self.scales_loss:
            return
        paths, values = _paths(module), by_path(state)
        weights = {paths[id(weight)]: weight for weight in module.trainable_weights}
        built, places = self._built(weights), self.places(weights)
        # Under `freeze` or `lora`, the state is for other weights.
        if places and by_path(self._state(built)).keys() == values.keys():
            for variable, place in zip(built.optimizer.variables, places, strict=True):
                variable.assign(jnp.array(values[place]))
            private_api.set_optimizer(module, built.optimizer)

    def with_rate(self, rate: Any) -> Self:
        other = copy.copy(self)
        vars(other).update(vars(self), _optimizer=Copy(self._optimizer).root)
        other.settings.learning_rate = rate
        return other

    @property
    def settings(self) -> keras.Optimizer:
        return self._optimizer

    def _variables(self, values: Mapping[str, Any], order: list[str] | None = None) -> Variables:
        weights = {}
        for path in order or sorted(values):
            known = self._weights.get(path, _Weight(path))
            weights[path] = weight_like(known.path, values[path])
            weights[path].overwrite_with_gradient = known.overwritten
        return weights

    def _built(self, weights: Variables) -> _Built:
        optimizer, known, names = Copy(self._optimizer).root, self._weights, self._undecayed_names
        undecayed = [w for path, w in weights.items() if path in known and not known[path].decays]
        optimizer.exclude_from_weight_decay(undecayed, names and [names.pattern])
        return _Built(optimizer, weights, build(optimizer, weights))

    def _state(self, built: _Built) -> PyTree:
        return jax.tree.map(lambda variable: variable.value, built.layout) | _scheduled_rate(built)


class ModelsOptimizer(KerasOptimizer):
    """What `model.optimizer` gives. It reads like Keras's own, with the model's learning rate."""

    def __init__(self, optimizer: KerasOptimizer, model: Any) -> None:
        rate, own = model.learning_rate, getattr(optimizer.settings, "learning_rate", None)
        is_constant = rate is not None and isinstance(own, keras.Variable)
        vars(self).update(vars(optimizer.with_rate(rate) if is_constant else optimizer))
        vars(self).update(_model=weakref.ref(model))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_model": None}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.settings, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("learning_rate", "_seen"):
            raise AttributeError(
                f"Only the learning_rate of a model's optimizer can change, not its {name}. Make "
                "a new one, and call model.compile(optimizer=...)."
            )
        super().__setattr__(name, value)

    @property
    def learning_rate(self) -> Rate:
        rate = self._model().learning_rate
        rate = float(self.settings.learning_rate) if rate is None else rate
        return Rate(rate, lambda new: setattr(self, "learning_rate", new))

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        model = self._model()
        if model.learning_rate is None or callable(value):
            model.optimizer = self.with_rate(value)
        else:
            model.learning_rate = float(value)

    @property
    def iterations(self) -> keras.Variable:
        state = self._model().opt_state
        batches = 0 if state is None else state["variables"][0]
        count = batches // (self.settings.gradient_accumulation_steps or 1)
        return keras.Variable(count, dtype="int32", trainable=False, name="iteration")


def _paths(model: keras.Model) -> dict[int, str]:
    return {id(weight): join(*path) for path, weight in weight_paths(model).items()}


def _trained_state(model: keras.Model) -> _Trained | None:
    """The state of a model's optimizer, or None if that has taken no step."""
    optimizer, paths = without_loss_scale(model.optimizer), _paths(model)
    if not (optimizer.built and int(optimizer.variables[0])):
        return None
    trained = [paths.get(id(weight), "") for weight in private_api.built_for(optimizer)]
    return _Trained(trained, [variable.value for variable in optimizer.variables])


def without_loss_scale(optimizer: keras.Optimizer) -> keras.Optimizer:
    """The optimizer inside a `LossScaleOptimizer`, since our step has a loss scale of its own."""
    is_scaling = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if is_scaling else optimizer


def _progress(optimizer: keras.Optimizer) -> tuple[int, float | None]:
    """An optimizer's count of steps, and its learning rate if that is a constant."""
    rate = getattr(optimizer, "learning_rate", None)
    return int(optimizer.variables[0]), float(rate) if isinstance(rate, keras.Variable) else None


def _scheduled_rate(built: _Built) -> dict[str, PyTree]:
    """A schedule's present rate, laid out as Optax does it: to be logged, and not to be set."""
    rate = getattr(built.optimizer, "learning_rate", None)
    if rate is None or "hyperparams" in built.layout:
        return {}
    return {
        "hyperparams": {"learning_rate": jnp.asarray(rate, jnp.float32)},
        "hyperparams_states": {"learning_rate": built.optimizer.variables[0].value},
    }


def _values(built: _Built, like: Params) -> Params:
    return replace_by_path(like, {path: weight.value for path, weight in built.weights.items()})
