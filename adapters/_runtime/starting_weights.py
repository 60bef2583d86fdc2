"""A model's weights before it is built."""

from typing import NamedTuple

from adapters._core.contract import Adapter, refrozen, starting_from
from adapters._core.trees import PyTree, conform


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

    def refrozen(self) -> "StartingWeights":
        """With what is now frozen on the user's module; itself if that has not changed."""
        new = StartingWeights(*refrozen(*self))
        return self if new.adapter is self.adapter else new

    def assigned(self, **fields: PyTree) -> "StartingWeights":
        """Like `given`, and checked against the weights that are known."""
        for name, value in fields.items():
            if (known := self.read(name)) is not None:
                fields[name] = conform(name, value, known)
        return self.given(fields.get("params"), fields.get("states"))
