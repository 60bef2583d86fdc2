"""A model's weights before it is built."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from adapters._core import meshes
from adapters._core.contract import Adapter, known_weights, refrozen
from adapters._core.trees import PyTree, conform, is_abstract
from adapters._core.wrapping import starting_from


class StartingWeights(NamedTuple):
    """An adapter whose `init` gives any weights that the user chose, and those weights."""

    adapter: Adapter
    params: PyTree = None
    states: PyTree = None

    def read(self, field: str) -> PyTree:
        """The "params" or "states", as far as they are known. There are no "ema_params" yet."""
        params, states = self.adapter.initial_weights() or (self.params, self.states)
        return {"params": params, "states": states}.get(field)

    def given(self, params: PyTree, states: PyTree) -> "StartingWeights":
        """The same module, with these weights where they are not None."""
        if params is None and states is None:
            return self
        return StartingWeights(
            starting_from(self.adapter, params, states),
            self.params if params is None else params,
            self.states if states is None else states,
        )

    def released(self) -> "StartingWeights":
        """Keep only the shapes of the given params, to free them once a state has their values."""
        if all(map(is_abstract, jax.tree.leaves(self.params))):
            return self
        return self.given(jax.tree.map(_shape_of, self.params), None)

    def with_automatic_axes(self) -> "StartingWeights":
        """Move any weights on a mesh with explicit axes to automatic ones, which steps can use."""
        weights = known_weights(self.adapter)
        own = filter(None, map(meshes.mesh_of, jax.tree.leaves(weights)))
        mesh = next(filter(meshes.explicit_axes, own), None)
        return (
            self if mesh is None else self.given(*meshes.typed_for(meshes.automatic(mesh), weights))
        )

    def refrozen(self) -> "StartingWeights":
        """Follow what is now frozen on the user's module. Returns `self` if nothing changed."""
        new = StartingWeights(*refrozen(*self))
        return self if new.adapter is self.adapter else new

    def assigned(self, **fields: PyTree) -> "StartingWeights":
        """Like `given`, and checked against the weights that are known."""
        for name, value in fields.items():
            if (known := self.read(name)) is not None:
                fields[name] = conform(name, value, known)
        return self.given(fields.get("params"), fields.get("states"))


def _shape_of(weight: PyTree) -> jax.ShapeDtypeStruct:
    """It may have been given as a Python number."""
    return jax.ShapeDtypeStruct(getattr(weight, "shape", ()), jnp.result_type(weight))
