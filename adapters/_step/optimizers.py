"""One optimizer or several by path."""

import functools
import itertools
from collections.abc import Collection, Mapping
from typing import Any

import jax
import optax

from adapters._core import scopes
from adapters._core.errors import listing
from adapters._core.foreign import ForeignOptimizer, translated
from adapters._core.jaxprs import flow
from adapters._core.paths import by_path, first_matches, replace_by_path
from adapters._core.trees import Params, PyTree, cast_like, strong, widen
from adapters._step import optax_contracts as contracts
from adapters._step import remainders
from adapters._step.freeze import Freeze, merge, only
from adapters._step.named_optimizers import named_optimizer
from adapters._step.optax_closures import repaired
from adapters._step.optax_contracts import LossAt
from adapters._step.state import TrainState

Paths = Collection[str]


class Optimizers:
    """Gives each trainable path to its optimizer. Frozen paths get no optimizer state.

    Attributes:
        foreign: Those that come from another library than Optax, by pattern.
        sole_foreign: The only optimizer, if it is such a one.
    """

    def __init__(self, optimizer: Any) -> None:
        self._several = isinstance(optimizer, Mapping)
        given = optimizer if self._several else {"*": optimizer}
        given = {pattern: _checked(one) for pattern, one in given.items()}
        self.foreign = {key: one for key, one in given.items() if isinstance(one, ForeignOptimizer)}
        self.sole_foreign = None if self._several else self.foreign.get("*")
        self.patterns = list(given) if self._several else []
        self._by_pattern = {key: repaired(one) for key, one in given.items()}

    def init(self, params: Params, trainable: Paths) -> Any:
        """The first state, which is float32 even for params of 16 bits."""
        states = {
            pattern: contracts.start(self._by_pattern[pattern], widen(only(params, paths)))
            for pattern, paths in self._groups(params, trainable).items()
        }
        return jax.tree.map(strong, states if self._several else states.get("*"))

    def anchors(self, params: Params, trainable: Paths) -> dict[str, jax.Array]:
        """By path, the parts of a first state that are made from the values of the params."""
        init = functools.partial(self.init, trainable=trainable)
        jaxpr = jax.make_jaxpr(init)(params)
        if not any(marks := flow(jaxpr, [1] * len(jaxpr.in_avals))):
            return {}
        return dict(itertools.compress(by_path(init(params)).items(), marks))

    def update(self, state: TrainState, trainable: Paths, grads: Params, at: LossAt) -> TrainState:
        """Step each optimizer for which `grads` has gradients."""
        params, slow = remainders.exact(state.params, state.remainders), state.ema_params
        states, given, own = self._by_owner(state), by_path(grads), by_path(params)
        if unknown := [path for path in given if path not in own]:
            raise ValueError(f"There are gradients for {listing(unknown)}, which are not params.")

        def value_fn(trial: Params) -> jax.Array:
            assert at.value_fn is not None
            return at.value_fn(cast_like(merge(state.params, trial), state.params))

        updated, loss = params, LossAt(at.value, at.value_fn and value_fn)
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
            with scopes.part(f"optimizer for {pattern!r}" if self._several else "optimizer"):
                part, lagging, new = contracts.step(
                    self._by_pattern[pattern], old, grad, part, loss, only(slow, paths)
                )
            states[pattern], updated = cast_like(new, old), merge(updated, part)
            slow = slow if lagging is None else merge(slow, lagging)
        updated, left = remainders.split(updated, state.params, state.remainders)
        opt_state = states if self._several else states["*"]
        return state.replace(params=updated, opt_state=opt_state, ema_params=slow, remainders=left)

    def evaluation_point(self, state: TrainState, trainable: Paths) -> Params:
        """The weights that the optimizers mean predictions to use."""
        point = contracts.evaluation_point(state.opt_state, state.params)
        for pattern, paths in self._groups(state.params, trainable).items():
            if contracts.looks_ahead(self._by_owner(state)[pattern], state.params):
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


def _checked(given: Any) -> optax.GradientTransformation:
    optimizer = named_optimizer(given) if isinstance(given, str) else translated("optimizer", given)
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            "optimizer must be an Optax optimizer such as optax.adam(1e-3), a Keras optimizer, a "
            f"name such as 'adam', or a dict of them by path pattern. Got {given!r}."
        )
    return optimizer
