"""Any object that is a pytree of its own weights."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from adapters._core.calling import Modes
from adapters._core.contract import OutputStates, Weights
from adapters._core.injection import Request, name_of
from adapters._core.paths import by_path, join, map_by_path, names_of, replace_by_path
from adapters._core.ties import Origin
from adapters._core.trees import Params, States, is_abstract, is_array, or_none, strong, with_zeros
from adapters.backends._base import Backend
from adapters.backends._layers import Layers, origins_in
from adapters.backends._modes import pass_modes, set_flags
from adapters.backends._weights import shallow_copy


class PytreeAdapter(Backend):
    """`params` is the object with only its floating-point arrays; `states` has the rest by path.

    The object is called on whole batches, and is taken to be pure.
    """

    def __init__(self, module: Any) -> None:
        super().__init__(f"module {name_of(module)!r}")
        self._module = shallow_copy(module)
        arrays = {
            path: leaf
            for path, leaf in by_path(module).items()
            if is_array(leaf) or is_abstract(leaf)
        }
        params = {p: a for p, a in arrays.items() if jnp.issubdtype(a.dtype, jnp.inexact)}
        states = {path: leaf for path, leaf in arrays.items() if path not in params}
        part = map_by_path(lambda path, _: params.get(path), module)
        self._weights = jax.tree.map(strong, (or_none(part), or_none(states)))
        self._held = origins_in(_nodes(module), params)

    def to_module(self, params: Params, states: States) -> Any:
        return self._build(params, states, Modes(self._calling, False))

    def initial_weights(self) -> Weights:
        return shallow_copy(self._weights)

    def _forward(self) -> Callable[..., Any]:
        return self._method_of(self._module)

    def _origins(self, params: Params) -> dict[str, Origin]:
        return self._held

    def _init(self, request: Request) -> OutputStates:
        params, states = with_zeros(self._weights)
        return self._apply(params, states, request)

    def _apply(self, params: Params, states: States, request: Request) -> OutputStates:
        modes = self._modes(request.training, params, request.held)
        module = self._build(params, states, modes)
        pass_modes(_layers(module), modes)
        args, kwargs = request.bind(self._injector)
        return OutputStates(self._method_of(module)(*args, **kwargs), params, states)

    def _build(self, params: Params, states: States, modes: Modes) -> Any:
        module = replace_by_path(self._module, by_path(params) | by_path(states))
        set_flags(_layers(module), modes)
        return module


def _layers(module: Any) -> Layers:
    """The nodes that have attributes, as lists and dicts do not."""
    return [(path, node) for path, node in _nodes(module) if hasattr(node, "__dict__")]


def _nodes(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """A pytree and each node within it, by path."""
    yield path, tree
    for keys, child in jax.tree.flatten_with_path(tree, lambda node: node is not tree)[0]:
        if not jax.tree_util.all_leaves([child]):
            yield from _nodes(child, join(path, *names_of(keys)))
