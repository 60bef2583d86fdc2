"""One Optax optimizer, or several by path."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import optax

from adapters._core.errors import listing
from adapters._core.paths import by_path, first_matches
from adapters._core.trees import Params, PyTree, cast_like, strong
from adapters._step.freeze import merge, only


class Optimizers:
    """Gives each trainable path to its optimizer. Frozen paths get no optimizer state."""

    def __init__(self, optimizer: Any) -> None:
        self._several = isinstance(optimizer, Mapping)
        given = optimizer if self._several else {"*": optimizer}
        for one in given.values():
            if not (hasattr(one, "init") and hasattr(one, "update")):
                raise TypeError(
                    f"optimizer must be an Optax optimizer such as optax.adam(1e-3), or a dict of "
                    f"them by path pattern. Got {one!r}."
                )
        self.patterns = list(given) if self._several else []
        self._by_pattern = {key: optax.with_extra_args_support(one) for key, one in given.items()}

    def init(self, params: Params, trainable: Collection[str]) -> Any:
        """The starting state."""
        states = {
            pattern: jax.tree.map(strong, self._by_pattern[pattern].init(only(params, paths)))
            for pattern, paths in self._groups(params, trainable).items()
        }
        return states if self._several else states.get("*")

    def update(
        self,
        params: Params,
        opt_state: PyTree,
        trainable: Collection[str],
        grads: Params,
        value: Any = None,
        value_fn: Callable[[Any], Any] | None = None,
    ) -> tuple[Any, Any]:
        """Step each optimizer for which `grads` has gradients."""
        states = dict(opt_state) if self._several else {"*": opt_state}
        given, own = by_path(grads), by_path(params)
        if unknown := [path for path in given if path not in own]:
            raise ValueError(f"There are gradients for {listing(unknown)}, which are not params.")
        updated = params
        for pattern, paths in self._groups(params, trainable).items():
            if not paths & given.keys():
                continue
            if missing := sorted(paths - given.keys()):
                raise ValueError(
                    f"The gradients lack {listing(missing)}. To update parts of the params in "
                    "turn, give each its own optimizer: optimizer={'part': ..., 'other': ...}."
                )
            part = only(params, paths)
            grad = merge(part, {path: given[path] for path in paths})
            extra = {} if value is None else {"value": value, "grad": grad}
            if value_fn is not None:
                extra["value_fn"] = lambda trial: value_fn(merge(params, trial))
            change, state = self._by_pattern[pattern].update(grad, states[pattern], part, **extra)
            states[pattern] = cast_like(state, states[pattern])
            updated = merge(updated, optax.apply_updates(part, change))
        return updated, states if self._several else states["*"]

    def _groups(self, params: Params, trainable: Collection[str]) -> dict[str, set[str]]:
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
