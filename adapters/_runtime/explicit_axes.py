"""Modules that were written for a mesh with explicit axes."""

from collections.abc import Callable
from typing import TypeGuard, TypeVar

import jax
from jax.sharding import PartitionSpec

from adapters._core import meshes
from adapters._core.added import Added, collect, pass_on
from adapters._core.batch import Batch, count_rows
from adapters._core.contract import Adapter, Call, LayerOutputs, OutputStates, completed
from adapters._core.paths import by_path, replace_by_path
from adapters._core.trees import Params, Preds, PyTree, States, is_array, with_zeros
from adapters._core.wrapping import Wrapper
from adapters._runtime.partitions import Specs, restricted
from adapters._runtime.placement import OnMesh, Placement

T = TypeVar("T")
Given = dict[str, PyTree]
"""The "params", "states", "rng" and "inputs" of a call."""


def has_explicit_axes(placement: Placement) -> TypeGuard[OnMesh]:
    return isinstance(placement, OnMesh) and bool(meshes.explicit_axes(placement.given))


def adapter_for(placement: Placement, adapter: Adapter) -> Adapter:
    return _EitherAxes(adapter, placement) if has_explicit_axes(placement) else adapter


def needs_explicit_axes(error: ValueError) -> bool:
    """Whether a trace failed because its axes were automatic."""
    return "Auto" in str(error)


def with_explicit_axes(
    placement: OnMesh, f: Callable[[PyTree], T], given: PyTree, specs: Specs
) -> T:
    """`f(given)` under the user's explicit axes. Arrays that have no spec are whole."""
    axes = meshes.explicit_axes(placement.given)
    arrays = {path: leaf for path, leaf in by_path(given).items() if is_array(leaf)}
    typed = {path: restricted(specs.get(path, PartitionSpec()), axes) for path in arrays}
    run = jax.sharding.explicit_axes(lambda own: f(replace_by_path(given, own)), axes=axes)
    try:
        return run(arrays, in_sharding=(typed,))
    except ValueError as error:
        if "evenly divide" in str(error):
            error.add_note(
                "Explicit axes split rows only evenly. Choose a batch_size that the mesh divides, "
                "and pass drop_remainder=True."
            )
        raise


class _EitherAxes(Wrapper):
    """Calls a module with automatic axes if it can, and else with the user's explicit ones.

    JAX refuses `out_sharding=` and `reshard` under the former, and most gathers under the latter.
    """

    def __init__(self, inner: Adapter, placement: OnMesh) -> None:
        super().__init__(inner)
        self._placement = placement

    def init(self, rng: jax.Array) -> Call:
        def from_own_weights(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            """Avoid the module's `init`, which computes with arrays whose axes may be explicit."""

            def run(params: Params) -> Preds:
                return self.apply(params, states, False, rng)(*args, **kwargs).preds

            params, states = with_zeros(self.initial_weights())
            params = completed(self.inner, params, rng, run)
            return OutputStates(run(params), params, states)

        def noting_shardings(params: None, states: None, rng: jax.Array) -> Call:
            def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
                out = self.inner.init(rng)(*args, **kwargs)
                for path, leaf in by_path({"params": out.params, "states": out.states}).items():
                    if any(spec := jax.typeof(leaf).sharding.spec):
                        self._placement.partitions.found[path] = spec
                return out

            return call

        if self.initial_weights() is not None:
            return from_own_weights
        return self._either(noting_shardings, None, None, rng)

    def apply(self, params: Params, states: States, training: bool, rng: jax.Array) -> Call:
        def make(params: Params, states: States, rng: jax.Array) -> Call:
            return self.inner.apply(params, states, training, rng)

        return self._either(make, params, states, rng)

    def layer_outputs(self, params: Params, states: States) -> Callable[..., LayerOutputs]:
        def make(params: Params, states: States, rng: None) -> Callable[..., LayerOutputs]:
            return self.inner.layer_outputs(params, states)

        return self._either(make, params, states, None)

    def _either(
        self, make: Callable[..., Callable[..., T]], params: Params, states: States, rng: PyTree
    ) -> Callable[..., T]:
        def run(given: Given) -> tuple[T, Added]:
            args, kwargs = given["inputs"]
            with collect() as added:
                return make(given["params"], given["states"], given["rng"])(*args, **kwargs), added

        def call(*args: PyTree, **kwargs: PyTree) -> T:
            given = {"params": params, "states": states, "rng": rng, "inputs": (args, kwargs)}
            try:
                result, added = run(given)
            except ValueError as error:
                if not needs_explicit_axes(error):
                    raise
                result, added = with_explicit_axes(self._placement, run, given, self._specs(given))
            pass_on(added)
            return result

        return call

    def _specs(self, given: Given) -> Specs:
        """The weights are split as they lie, and the inputs by their rows."""
        params, states, rows = given["params"], given["states"], count_rows(Batch(given["inputs"]))
        if params is None and self._placement.partitions.rules:
            return {}
        split, specs = self._placement.rows(params, states), {}
        for path, leaf in by_path(given["inputs"], "inputs").items():
            if getattr(leaf, "shape", ())[:1] == (rows,) and rows % split.parts == 0:
                specs[path] = split.sharding().spec
        return specs | self._placement.partitions.of(params, states)
