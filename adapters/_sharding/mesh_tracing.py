"""Tracing under the model's mesh, so that the constraints inside a module work."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeGuard, TypeVar

import jax
from jax.sharding import PartitionSpec

from adapters._core import devices
from adapters._core.added import Added, collect, pass_on
from adapters._core.batch import Batch, count_rows
from adapters._core.compat import JaxError, traced_under
from adapters._core.contract import Adapter, Call, LayerOutputs, OutputStates
from adapters._core.paths import by_path, replace_by_path
from adapters._core.trees import Params, Preds, PyTree, States, is_array, with_zeros
from adapters._core.wrapper import Wrapper
from adapters._sharding.placement import OnMesh, Placement, Specs, restricted
from adapters._step.steps import Steps, StepsWrapper

T = TypeVar("T")
Given = dict[str, PyTree]  # The "params", "states", "rng" and "inputs" of a call.


def has_explicit_axes(placement: Placement) -> TypeGuard[OnMesh]:
    return isinstance(placement, OnMesh) and bool(devices.explicit_axes(placement.given))


def adapter_for(placement: Placement, adapter: Adapter) -> Adapter:
    return _EitherAxes(adapter, placement) if has_explicit_axes(placement) else adapter


def _with_explicit_axes(placement: OnMesh, f: Callable[..., T], given: PyTree, specs: Specs) -> T:
    """`f(given)` under the user's explicit axes. Arrays that have no spec are whole."""
    axes = devices.explicit_axes(placement.given)
    arrays = {path: leaf for path, leaf in by_path(given).items() if is_array(leaf)}
    typed = {path: restricted(specs.get(path, PartitionSpec()), axes) for path in arrays}
    run = jax.sharding.explicit_axes(lambda own: f(replace_by_path(given, own)), axes=axes)
    try:
        return run(arrays, in_sharding=(typed,))
    except ValueError as error:
        if JaxError.UNEVEN_SPLIT.found_in(error):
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
            params = self.inner._with_added_params(params, rng, run)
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
        return self._either(None, None, rng, noting_shardings)

    def apply(self, params: Params, states: States, training: bool, rng: jax.Array) -> Call:
        apply = self.inner.apply
        return self._either(params, states, rng, lambda p, s, k: apply(p, s, training, k))

    def layer_outputs(self, params: Params, states: States) -> Callable[..., LayerOutputs]:
        return self._either(params, states, None, lambda p, s, _: self.inner.layer_outputs(p, s))

    def _either(self, params: Params, states: States, rng: PyTree, make: Callable) -> Callable:
        def run(given: Given) -> tuple[Any, Added]:
            args, kwargs = given["inputs"]
            with collect() as added:
                return make(given["params"], given["states"], given["rng"])(*args, **kwargs), added

        def call(*args: PyTree, **kwargs: PyTree) -> Any:
            given = {"params": params, "states": states, "rng": rng, "inputs": (args, kwargs)}
            try:
                result, added = run(given)
            except ValueError as error:
                if not JaxError.NEEDS_EXPLICIT_AXES.found_in(error):
                    raise
                result, added = _with_explicit_axes(self._placement, run, given, self._specs(given))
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


def steps_for(placement: Placement, make: Callable[[Adapter], Steps], adapter: Adapter) -> Steps:
    if not isinstance(placement, OnMesh):
        return make(adapter)
    return _UnderMesh(make(adapter_for(placement, adapter)), placement)


def under(placement: Placement, f: Callable[..., T], *arguments: Any) -> T:
    """`f(*arguments)` under the mesh with automatic axes, or as near to that as JAX allows."""
    if not isinstance(placement, OnMesh):
        return f(*arguments)
    with traced_under(placement.mesh):
        try:
            return f(*arguments)
        except ValueError as error:
            if names := JaxError.MISSING_MESH_AXIS.found_in(error):
                return _without_mesh(placement, names, lambda: f(*arguments))
            if not (JaxError.NEEDS_EXPLICIT_AXES.found_in(error) and has_explicit_axes(placement)):
                raise
        result = _with_explicit_axes(placement, lambda given: f(*given), arguments, {})
    placement.partitions.warn_once(
        "explicit",
        "A loss, metric or preprocess needs the mesh's explicit axes, so each device computes the "
        "whole step. That happens if it reads a JAX array that was made under them. Make such a "
        "constant with NumPy, or set a mesh with axis_types=(jax.sharding.AxisType.Auto, ...).",
    )
    return result


def _without_mesh(placement: OnMesh, missing: list[str], f: Callable[[], T]) -> T:
    """Flax leaves its constraints out when there is no mesh. JAX's own cannot do without."""
    try:
        with traced_under(devices.none()):
            result = f()
    except RuntimeError as error:
        if not JaxError.NEEDS_MESH.found_in(error):
            raise
        raise ValueError(placement.partitions.missing(missing, "an array")) from None
    placement.partitions.warn_of_missing(missing, "some arrays")
    return result


class _UnderMesh(StepsWrapper):
    """Other `Steps`, each traced `under` the mesh."""

    def __init__(self, inner: Steps, placement: OnMesh) -> None:
        super().__init__(inner)
        self._placement = placement

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return under(self._placement, partial(super()._call, name, **kwargs), *args)
