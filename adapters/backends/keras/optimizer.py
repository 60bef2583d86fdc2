"""Keras's optimizers, with Optax's interface, for the params of any backend."""

import contextlib
import copy
import weakref
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import keras
import numpy as np

from adapters._core.foreign import ForeignOptimizer
from adapters._core.paths import by_path, replace_by_path, unused_name
from adapters._core.trees import Params, PyTree
from adapters.backends.keras import private_api
from adapters.backends.keras.copies import Copy, Variables, numbered, require_jax, weights_of


def translate_optimizer(given: Any, weights: Variables | None = None) -> Any:
    return KerasOptimizer(given, weights or {}) if isinstance(given, keras.Optimizer) else given


class KerasOptimizer(ForeignOptimizer):
    """Each trace builds a copy of the user's object, and lets Keras assign to its variables.

    `weights` are the variables of the user's Keras model by path, if it is one. The state starts
    from that of `resumed.optimizer`, if Keras has trained or loaded that model.
    """

    def __init__(
        self, given: keras.Optimizer, weights: Variables, resumed: keras.Model | None = None
    ) -> None:
        require_jax()
        inner = without_loss_scale(given)
        self.unbuilt, self.finishes = _unbuilt(inner), inner.use_ema
        self.scales_loss = inner is not given or inner.loss_scale_factor is not None
        self.unbuilt.loss_scale_factor = None
        for variable in self.unbuilt.variables:  # Keras's `fit` would delete a shared array.
            variable.assign(np.array(variable))
        ids, self._undecayed_names = private_api.decay_exclusions(inner)
        self._undecayed = {path for path, weight in weights.items() if id(weight) in ids}
        if ids and not self._undecayed:
            raise ValueError(
                "The optimizer excludes variables from weight decay that are not those of the "
                "wrapped Keras model, so they would decay. Exclude them by var_names= instead."
            )
        self._keras_paths = {path: weight.path for path, weight in weights.items()}
        self._overwritten = {path for path, one in weights.items() if one.overwrite_with_gradient}
        self._source: weakref.ref[keras.Optimizer] | None = weakref.ref(inner)
        self._seen = steps, _ = _steps_and_rate(inner)
        self._trained: tuple[list[str], list[jax.Array]] | None = None  # Its weights and state.
        if resumed is not None and inner.built and steps:
            own = without_loss_scale(resumed.optimizer)
            paths = list(weights_of(resumed, private_api.trained_by(own)))
            self._trained = paths, [variable.value for variable in own.variables]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_source": None}

    def __repr__(self) -> str:
        return type(self.unbuilt).__name__

    def init(self, params: Params) -> PyTree:
        values = by_path(params)
        state = self._built(self._variables(values)).state()
        if self._trained is None or sorted(self._trained[0]) != sorted(values):
            return state
        paths, trained = self._trained
        if not (places := self.places({path: values[path] for path in paths})):
            raise ValueError(
                f"The state that Keras has trained in {self!r} cannot be carried over, because "
                "some of its arrays do not say which weight they are for. Make those with "
                "add_variable_from_reference, or compile the model with a new optimizer."
            )
        resumed = dict(zip(places, map(jnp.asarray, trained), strict=True))
        resumed.pop("hyperparams/learning_rate", None)
        return replace_by_path(state, resumed)

    def update(self, grads: Params, state: PyTree, params: Params) -> tuple[Params, PyTree]:
        built, given = self._built(self._variables(by_path(params))).load(state), by_path(grads)
        scheduled = built.scheduled_rate()  # That of this step, and not of the next.
        built.optimizer.apply([given[path] for path in built.weights], [*built.weights.values()])
        return jax.tree.map(jnp.subtract, built.params(params), params), built.state() | scheduled

    def finished(self, state: PyTree, params: Params) -> Params:
        built = self._built(self._variables(by_path(params))).load(state)
        built.optimizer.finalize_variable_values(list(built.weights.values()))
        stepped = built.optimizer.iterations > 0  # Before that, the average is all zeros.
        return jax.tree.map(lambda *both: jnp.where(stepped, *both), built.params(params), params)

    def assigned_rate(self) -> float | None:
        if self._source is None or (source := self._source()) is None:
            return None
        (steps, rate), self._seen = self._seen, _steps_and_rate(source)
        # If Keras has trained with it since, then it was that run which changed the rate.
        return self._seen[1] if self._seen[0] == steps and self._seen[1] != rate else None

    def of_model(self, model: Any) -> "ModelsOptimizer":
        return ModelsOptimizer(self, model)

    def hand_to(self, module: Any, state: PyTree) -> None:
        if not (isinstance(module, keras.Model) and module.compiled) or self.scales_loss:
            return
        weights, values = weights_of(module, module.trainable_weights), by_path(state)
        built, places = self._built(weights), self.places(weights)
        # Under `freeze` or `lora`, the state is for other weights.
        if places and by_path(built.state()).keys() == values.keys():
            for variable, place in zip(built.optimizer.variables, places, strict=True):
                variable.assign(jnp.array(values[place]))
            private_api.set_optimizer(module, built.optimizer)

    def places(self, weights: Mapping[str, Any]) -> list[str]:
        """For the variables of an optimizer that is built for these weights, our state's paths.

        Keras builds in the model's order, and we in that of the paths. There are none if some
        array does not show which weight it is for.
        """
        found: list[str] = []

        def compare(values: dict[str, jax.Array]) -> None:
            ours, theirs = (self._built(self._variables(values, o)) for o in (None, list(weights)))
            if not any(one.shape for (owner, _), one in ours.others.items() if owner is None):
                layout = theirs.layout | {"variables": list(map(theirs.others.get, ours.others))}
                paths = {id(variable): path for path, variable in by_path(layout).items()}
                found.extend(paths[id(variable)] for variable in theirs.optimizer.variables)

        shapes = {path: jax.ShapeDtypeStruct(w.shape, w.dtype) for path, w in weights.items()}
        jax.eval_shape(compare, shapes)
        return found

    def is_from(self, optimizer: keras.Optimizer | None) -> bool:
        """Whether this stands for that object of the user's."""
        source = self._source and self._source()
        return source is not None and source is without_loss_scale(optimizer)

    def with_rate(self, rate: Any) -> Self:
        other = copy.copy(self)
        vars(other).update(vars(self), unbuilt=Copy(self.unbuilt).root)
        other.unbuilt.learning_rate = rate
        return other

    def _variables(self, values: Mapping[str, Any], order: list[str] | None = None) -> Variables:
        """Variables with Keras's paths, by which some optimizers choose what to do with each."""
        weights = {}
        for path in order or sorted(values):
            *scopes, name = filter(None, (self._keras_paths.get(path, path) or "weight").split("/"))
            with contextlib.ExitStack() as stack:
                for scope in scopes:
                    stack.enter_context(keras.name_scope(scope))
                weights[path] = keras.Variable(values[path], name=_Name(name))
            weights[path].overwrite_with_gradient = path in self._overwritten
        return weights

    def _built(self, weights: Variables) -> "_Built":
        optimizer, names = Copy(self.unbuilt).root, self._undecayed_names
        undecayed = [weight for path, weight in weights.items() if path in self._undecayed]
        optimizer.exclude_from_weight_decay(undecayed, names and [names.pattern])
        return _Built(optimizer, weights)


class _Name(str):
    """Each is an object of its own, so a variable that is named after a weight shows which."""


class _Built:
    """Builds an optimizer for these weights.

    Attributes:
        layout: Its variables, laid out as the saved state. "slots" has those that belong to a
            weight, by their name and then its path, so they are sharded as it is. A learning rate
            is under "hyperparams", as in Optax. "variables" lists the others.
        others: Those others, by the path of the weight that each is named after, if any.
    """

    def __init__(self, optimizer: keras.Optimizer, weights: Variables) -> None:
        self.optimizer, self.weights = optimizer, weights
        paths, add = {id(w): p for p, w in weights.items()}, optimizer.add_variable_from_reference
        slots: dict[str, Variables] = {}

        def add_slot(reference_variable: Any, name: Any = None, *args: Any, **kwargs: Any) -> Any:
            slot = add(reference_variable, name, *args, **kwargs)
            if (path := paths.get(id(reference_variable))) is not None:
                taken = [other for other in slots if path in slots[other]]
                slots.setdefault(unused_name(name or "slot", taken), {})[path] = slot
            return slot

        optimizer.add_variable_from_reference = add_slot
        optimizer.build(list(weights.values()))
        optimizer.built = True
        del optimizer.add_variable_from_reference
        self.layout: dict[str, PyTree] = {"slots": slots}
        if isinstance(rate := getattr(optimizer, "learning_rate", None), keras.Variable):
            self.layout["hyperparams"] = {"learning_rate": rate}
        placed = set(map(id, jax.tree.leaves(self.layout)))
        self.layout["variables"] = [one for one in optimizer.variables if id(one) not in placed]
        owners = {id(weight.name): path for path, weight in weights.items()}
        self.others = numbered((owners.get(id(one.name)), one) for one in self.layout["variables"])

    def load(self, state: PyTree) -> Self:
        own = {key: state[key] for key in self.layout}
        jax.tree.map(lambda variable, value: variable.assign(value), self.layout, own)
        return self

    def state(self) -> PyTree:
        return jax.tree.map(lambda variable: variable.value, self.layout) | self.scheduled_rate()

    def params(self, like: Params) -> Params:
        return replace_by_path(like, {path: weight.value for path, weight in self.weights.items()})

    def scheduled_rate(self) -> dict[str, PyTree]:
        """A schedule's present rate, laid out as Optax does it: to be logged, and not to be set."""
        rate = getattr(self.optimizer, "learning_rate", None)
        if rate is None or "hyperparams" in self.layout:
            return {}
        return {
            "hyperparams": {"learning_rate": jnp.asarray(rate, jnp.float32)},
            "hyperparams_states": {"learning_rate": self.optimizer.variables[0].value},
        }


class Rate(keras.Variable):
    """A variable with the present learning rate. To assign it sets `owner.learning_rate`."""

    def __init__(self, value: float, owner: Any) -> None:
        super().__init__(value, dtype="float32", trainable=False, name="learning_rate")
        self._owner = owner

    def assign(self, value: Any) -> jax.Array:
        self._owner.learning_rate = float(assigned := super().assign(value))
        return assigned


class ModelsOptimizer(KerasOptimizer):
    """What `model.optimizer` gives. It reads like Keras's own, with the model's learning rate."""

    def __init__(self, optimizer: KerasOptimizer, model: Any) -> None:
        rate, own = model.learning_rate, getattr(optimizer.unbuilt, "learning_rate", None)
        if rate is not None and isinstance(own, keras.Variable):
            optimizer = optimizer.with_rate(rate)
        vars(self).update(vars(optimizer), _model=weakref.ref(model))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_model": None}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.unbuilt, name)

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
        return Rate(float(self.unbuilt.learning_rate) if rate is None else rate, self)

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        model = self._model()
        if model.learning_rate is None or callable(value):
            model.optimizer = self.with_rate(value)
        else:
            model.learning_rate = float(value)

    @property
    def iterations(self) -> keras.Variable:
        batches = 0 if (state := self._model().opt_state) is None else state["variables"][0]
        count = batches // (self.unbuilt.gradient_accumulation_steps or 1)
        return keras.Variable(count, dtype="int32", trainable=False, name="iteration")


def without_loss_scale(optimizer: keras.Optimizer) -> keras.Optimizer:
    """The optimizer inside a `LossScaleOptimizer`, since our step has a loss scale of its own."""
    is_scaling = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if is_scaling else optimizer


def _unbuilt(optimizer: keras.Optimizer) -> keras.Optimizer:
    """A copy as it was before its first step, apart from the learning rate."""
    result, trial = Copy(optimizer), Copy(optimizer)
    pairs = zip(result.parts, trial.parts, strict=True)
    if built := [pair for pair in pairs if isinstance(pair[0], keras.Optimizer) and pair[0].built]:
        for ours, twice_built in built:
            ours.built = twice_built.built = False
        jax.eval_shape(lambda: trial.root.build(private_api.trained_by(trial.root)))
        for pair in built:
            private_api.undo_build(*pair)
    return result.root


def _steps_and_rate(optimizer: keras.Optimizer) -> tuple[int, float | None]:
    """The rate is None unless it is a constant."""
    rate = getattr(optimizer, "learning_rate", None)
    return int(optimizer.variables[0]), float(rate) if isinstance(rate, keras.Variable) else None
