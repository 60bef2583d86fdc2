"""Optimizers by name and by path, and their learning rates."""

import inspect
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from adapters._core.errors import check_number, listing, suggestion
from adapters._core.foreign import ForeignOptimizer, translated
from adapters._core.paths import by_path, first_matches, join, replace_by_path
from adapters._core.trees import Params, PyTree, cast_like, is_narrow, strong, widen
from adapters._jaxpr import analysis
from adapters._step import optax_special_cases as special
from adapters._step.optax_special_cases import LossAt
from adapters._step.state import TrainState
from adapters._step.trainable import Freeze, merge, only

Paths = Collection[str]
_B1, _B2, _EPSILON = 0.9, 0.999, 1e-7
_RATE = "learning_rate"


def _named(name: str) -> optax.GradientTransformation:
    """One that exposes its learning rate."""
    if (key := name.lower()) not in _NAMED:
        raise ValueError(
            f"There is no optimizer called {name!r}.{suggestion(key, _NAMED)} Pass an Optax or "
            f"Keras optimizer, or choose from: {listing(sorted(_NAMED), limit=len(_NAMED))}."
        )
    make = optax.inject_hyperparams(lambda learning_rate: _NAMED[key](learning_rate))
    return make(0.01 if key == "sgd" else 0.001)


def _adam(rate: float, weight_decay: float = 0.0) -> optax.GradientTransformation:
    def update(grads: Params, state: Any, params: Params = None) -> tuple[Params, Any]:
        # Keras adds epsilon before it corrects the second moment's bias, and Optax after.
        epsilon = _EPSILON / jnp.sqrt(1 - _B2 ** (state.count + 1))
        return optax.scale_by_adam(eps=epsilon).update(grads, state)

    scale = optax.GradientTransformation(optax.scale_by_adam().init, update)
    decay = optax.add_decayed_weights(weight_decay) if weight_decay else optax.identity()
    return optax.chain(scale, decay, optax.scale_by_learning_rate(rate))


class _NadamState(NamedTuple):
    moments: optax.ScaleByAdamState
    product: jax.Array


def _nadam(rate: float) -> optax.GradientTransformation:
    """Unlike Optax's, it warms the momentum up, and `product` is that of the momenta so far."""
    adam = optax.scale_by_adam()

    def update(grads: Params, state: _NadamState, params: Params = None) -> tuple[Params, Any]:
        count, first, second = moments = adam.update(grads, state.moments)[1]
        now, later = (_B1 * (1 - 0.5 * 0.96 ** (count + ahead)) for ahead in (0, 1))
        product = state.product * now

        def one(grad: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
            ahead = later * first / (1 - product * later) + (1 - now) * grad / (1 - product)
            return -rate * ahead / (jnp.sqrt(second / (1 - _B2**count)) + _EPSILON)

        return jax.tree.map(one, grads, first, second), _NadamState(moments, product)

    return optax.GradientTransformation(lambda p: _NadamState(adam.init(p), jnp.ones(())), update)


_NAMED: dict[str, Callable[[float], optax.GradientTransformation]] = {
    "sgd": optax.sgd,
    "rmsprop": partial(optax.rmsprop, eps=_EPSILON),
    "adam": _adam,
    "adamw": partial(_adam, weight_decay=0.004),
    "adadelta": partial(optax.adadelta, rho=0.95, eps=_EPSILON),
    "adagrad": partial(optax.adagrad, eps=_EPSILON),
    "adamax": partial(optax.adamax, eps=_EPSILON),
    "nadam": _nadam,
    "lion": partial(optax.lion, weight_decay=0.0),
    "lamb": partial(optax.lamb, eps=_EPSILON),
}


class Optimizers:
    """Gives each trainable path to its optimizer. Frozen paths get no optimizer state.

    The `foreign` ones, by pattern, are not Optax's. The only optimizer may be the `sole_foreign`.
    """

    def __init__(self, optimizer: Any) -> None:
        self._several = isinstance(optimizer, Mapping)
        given = optimizer if self._several else {"*": optimizer}
        given = {pattern: _checked(one) for pattern, one in given.items()}
        self.foreign = {key: one for key, one in given.items() if isinstance(one, ForeignOptimizer)}
        self.sole_foreign = None if self._several else self.foreign.get("*")
        self.patterns = list(given) if self._several else []
        self._by_pattern = {key: special.repaired(one) for key, one in given.items()}

    def init(self, params: Params, trainable: Paths) -> Any:
        """The first state, which is float32 even for params of 16 bits."""
        states = {
            pattern: special.start(self._by_pattern[pattern], widen(only(params, paths)))
            for pattern, paths in self._groups(params, trainable).items()
        }
        return jax.tree.map(strong, states if self._several else states.get("*"))

    def anchors(self, params: Params, trainable: Paths) -> dict[str, jax.Array]:
        """By path, the parts of a first state that are made from the values of the params."""
        jaxpr = jax.make_jaxpr(partial(self.init, trainable=trainable))(params)
        if not any(marks := analysis.flow(jaxpr, [1] * len(jaxpr.in_avals))):
            return {}
        return dict(itertools.compress(by_path(self.init(params, trainable)).items(), marks))

    def update(self, state: TrainState, trainable: Paths, grads: Params, at: LossAt) -> TrainState:
        """Step each optimizer for which `grads` has gradients."""
        states, given, own = self._by_owner(state), by_path(grads), by_path(state.params)
        if unknown := [path for path in given if path not in own]:
            raise ValueError(f"There are gradients for {listing(unknown)}, which are not params.")
        loss = at.after(lambda trial: cast_like(merge(state.params, trial), state.params))
        exact = {path: widen(own[path]) + rest for path, rest in (state.remainders or {}).items()}
        updated = params = replace_by_path(state.params, exact)
        slow = state.ema_params
        for pattern, paths in self._groups(params, trainable).items():
            if not paths & given.keys():
                continue
            if missing := sorted(paths - given.keys()):
                raise ValueError(
                    f"The gradients lack {listing(missing)}. To update parts of the params in "
                    "turn, give each its own optimizer: optimizer={'part': ..., 'other': ...}."
                )
            part, old = only(params, paths), states[pattern]
            grad = merge(part, {path: widen(given[path]) for path in paths})
            with analysis.part(f"optimizer for {pattern!r}" if self._several else "optimizer"):
                part, lagging, new = special.step(
                    self._by_pattern[pattern], old, grad, part, loss, only(slow, paths)
                )
            states[pattern], updated = cast_like(new, old), merge(updated, part)
            slow = slow if lagging is None else merge(slow, lagging)
        state = state.replace(opt_state=states if self._several else states["*"], ema_params=slow)
        return _with_params(state, updated)

    def evaluation_point(self, state: TrainState, trainable: Paths) -> Params:
        """The weights that the optimizers mean predictions to use."""
        point = special.evaluation_point(state.opt_state, state.params)
        for pattern, paths in self._groups(state.params, trainable).items():
            if special.looks_ahead(self._by_owner(state)[pattern], state.params):
                point |= by_path(only(state.ema_params, paths))
        return replace_by_path(state.params, point)

    def finished(self, state: TrainState, freeze: Freeze) -> TrainState:
        """The state with the weights that the optimizers mean a `fit` to end with."""
        params = state.params
        for pattern, paths in self._groups(params, freeze.trainable(params)).items():
            if pattern in self.foreign:
                own, part = self._by_owner(state)[pattern], widen(only(params, paths))
                params = merge(params, self.foreign[pattern].finished(own, part))
        return state.replace(params=cast_like(params, state.params))

    def _by_owner(self, state: TrainState) -> dict[str, PyTree]:
        return dict(state.opt_state) if self._several else {"*": state.opt_state}

    def _groups(self, params: Params, trainable: Paths) -> dict[str, set[str]]:
        if not self._several:
            return {"*": set(trainable)} if trainable else {}
        owners = first_matches("optimizer", list(self._by_pattern), list(by_path(params)))
        if orphans := sorted(set(trainable) - owners.keys()):
            raise ValueError(
                f"No optimizer pattern matches {listing(orphans)}. "
                "Add a last pattern '*' for the rest, or freeze them."
            )
        groups = {key: {p for p in trainable if owners[p] == key} for key in self._by_pattern}
        return {pattern: paths for pattern, paths in groups.items() if paths}


def start_remainders(params: Params, trainable: Paths) -> dict[str, jax.Array] | None:
    """What makes weights that are held in 16 bits as exact as float32.

    In bfloat16, 1 - 0.001 is 1. So the optimizer works on `weight + remainder`, in float32, and
    what the weight cannot hold of the result is kept for the next update.
    """
    narrow = {p: a for p, a in by_path(params).items() if p in trainable and is_narrow(a)}
    return jax.tree.map(jnp.zeros_like, widen(narrow)) or None


def _with_params(state: TrainState, exact: Params) -> TrainState:
    """The state with new params, of which those in 16 bits leave new remainders."""
    if not state.remainders:
        return state.replace(params=exact)
    wide, old = by_path(exact), by_path(state.params)
    # Without the barrier, the compiler may skip a cast down that is followed by a cast up.
    held = jax.lax.optimization_barrier({p: wide[p].astype(old[p].dtype) for p in state.remainders})
    left = {p: jnp.nan_to_num(wide[p] - widen(a), nan=0) for p, a in held.items()}
    return state.replace(params=replace_by_path(exact, held), remainders=left)


def takes_total_steps(optimizer: Any) -> bool:
    """Whether this is a function that makes an optimizer for a `fit`, or a dict with one."""
    if isinstance(optimizer, Mapping):
        return any(map(takes_total_steps, optimizer.values()))
    return callable(optimizer) and "total_steps" in inspect.signature(optimizer).parameters


def with_total_steps(optimizer: Any, total: int) -> Any:
    if isinstance(optimizer, Mapping):
        return {pattern: with_total_steps(one, total) for pattern, one in optimizer.items()}
    made = optimizer(total_steps=total) if takes_total_steps(optimizer) else optimizer
    return _checked(made) if made is None else made


def _checked(given: Any) -> optax.GradientTransformation:
    optimizer = _named(given) if isinstance(given, str) else translated("optimizer", given)
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            "optimizer must be an Optax optimizer such as optax.adam(1e-3), a Keras optimizer, a "
            "name such as 'adam', or a dict of them by path pattern. Model also takes a function "
            f"that makes one, whose argument is called total_steps. Got {given!r}."
        )
    return optimizer


def find_rates(paths: Iterable[str], patterns: Iterable[str]) -> dict[str, str]:
    """The state's path for each exposed rate, by log key. `patterns` name several optimizers."""
    found = [p for p in paths if p.startswith("opt_state/") and p.endswith(f"/hyperparams/{_RATE}")]
    owners = sorted(patterns, key=len, reverse=True)

    def key(path: str) -> str:
        where = path.removeprefix("opt_state/").removesuffix(f"hyperparams/{_RATE}")
        owner = next((name for name in owners if where.startswith(name + "/")), None)
        if owner is not None and sum(p.startswith(f"opt_state/{owner}/") for p in found) == 1:
            return join(_RATE, owner)
        return join(_RATE, where.rstrip("/")) if len(found) > 1 else _RATE

    return {key(path): path for path in found}


def rate_changes(rates: dict[str, str], paths: Iterable[str], value: Any) -> dict[str, float]:
    """The new value for each path, from one number or a dict by pattern."""
    if not rates:
        raise ValueError(
            "The optimizer does not expose its learning rate. Build it with "
            "optax.inject_hyperparams(optax.adam)(learning_rate=1e-3)."
        )
    if any(f"/hyperparams_states/{_RATE}" in path for path in paths):
        raise ValueError(
            "The learning rate follows a schedule, which would overwrite the new value. Give "
            "optax.inject_hyperparams a constant rate, or chain optax.contrib.reduce_on_plateau()."
        )
    named = value if isinstance(value, dict) else None
    wanted = {join(_RATE, k): v for k, v in named.items()} if named else dict.fromkeys(rates, value)
    if unknown := wanted.keys() - rates.keys():
        raise ValueError(
            f"There is no {sorted(unknown)}. The optimizer exposes {list(rates)}. Assign one "
            "number, or a dict with the keys of model.learning_rate."
        )
    return {rates[key]: check_number(key, rate) for key, rate in wanted.items()}
