"""Which weights train, and which running statistics move."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from adapters._core.contract import Adapter, frozen_by
from adapters._core.paths import (
    all_nearby,
    by_path,
    map_by_path,
    matches,
    replace_by_path,
    require_match,
)
from adapters._core.trees import Params, PyTree, States, is_inexact

FreezeSpec = str | Iterable[str] | Callable[[str], bool] | None


def only(tree: PyTree, paths: Collection[str]) -> Any:
    """`tree` with None in place of every other leaf, so that Optax sees its own structure."""
    return map_by_path(lambda path, leaf: leaf if path in paths else None, tree)


def merge(tree: PyTree, part: PyTree) -> Any:
    """Put back what `only` took."""
    return replace_by_path(tree, by_path(part))


class Freeze:
    """Globs or a predicate on paths, together with what the module itself has frozen."""

    def __init__(self, spec: FreezeSpec, adapter: Adapter) -> None:
        self._adapter = adapter
        self._predicate = spec if callable(spec) else None
        given: Any = () if spec is None or callable(spec) else spec
        several = isinstance(given, Iterable) and not isinstance(given, str)
        self._patterns = list(given) if several else [given]
        if not all(isinstance(pattern, str) for pattern in self._patterns):
            raise TypeError(
                f"freeze takes a glob such as 'backbone/*', a list of globs, or a function of "
                f"the path that returns True to freeze it. Got {spec!r}."
            )

    def check(self, params: Params, states: States) -> None:
        """Raise if a pattern selects nothing."""
        state_paths = list(by_path(states))
        paths = [*by_path(params), *state_paths, *map(self._adapter.layer_path, state_paths)]
        for pattern in self._patterns:
            require_match("freeze", pattern, list(dict.fromkeys(paths)))

    def trainable(self, params: Params) -> set[str]:
        """The paths that get a gradient. Integer leaves cannot."""
        floats = (p for p, a in by_path(params).items() if is_inexact(a))
        own = frozen_by(self._adapter, params)
        return {path for path in floats if not (self.selects(path) or path in own)}

    def frozen(self, params: Params) -> set[str]:
        return by_path(params).keys() - self.trainable(params)

    def held(self, params: Params, states: States) -> set[str]:
        """The paths of the states of frozen layers."""
        own = frozen_by(self._adapter, params)
        if not (own or self._patterns or self._predicate):
            return set()
        among_frozen = all_nearby({p: p in own or self.selects(p) for p in by_path(params)})

        def is_held(state_path: str) -> bool:
            layer = self._adapter.layer_path(state_path).rpartition("/")[0]
            return self.selects_state(state_path) or state_path in own or among_frozen(layer)

        return set(filter(is_held, by_path(states)))

    def hold_states(self, params: Params, new: States, old: States) -> States:
        """`new`, except for the states of frozen layers."""
        held = self.held(params, old)
        return merge(new, only(old, held)) if held else new

    def selects_state(self, path: str) -> bool:
        by_layer = self.selects(self._adapter.layer_path(path))
        return by_layer or any(matches(pattern, path) for pattern in self._patterns)

    def selects(self, path: str) -> bool:
        if self._predicate is not None:
            return bool(self._predicate(path))
        return any(matches(pattern, path) for pattern in self._patterns)
