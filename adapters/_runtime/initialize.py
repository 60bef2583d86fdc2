"""Running a function that makes a state, with as little compiling and memory as possible."""

import functools
from collections.abc import Callable, Collection, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.sharding import Mesh

from adapters._core import devices
from adapters._core.contract import Adapter, Weights
from adapters._core.devices import is_large
from adapters._core.paths import by_path, replace_by_path
from adapters._core.trees import Array, Params, PyTree, States, conform, is_abstract, is_float
from adapters._core.wrapper import starting_from
from adapters._jaxpr.analysis import equations, without_dead_code
from adapters._jaxpr.compile_cache import CachedJit
from adapters._sharding.batches import put
from adapters._sharding.placement import OnMesh, Placement
from adapters._step.state import TrainState
from adapters._step.steps import Steps

# Compiling one draw alone, with the operations around it, costs about as much as this many do
# in a whole program.
_DRAWS_PER_SHAPE = 8


class Computed(NamedTuple):
    """A state, and the `new` arrays in it, which nobody else holds and so need no copy."""

    state: TrainState
    new: Sequence[Array] = ()


def compute_in_place(
    f: Callable[..., TrainState], arguments: PyTree, placement: Placement
) -> Computed:
    """`f(*arguments)`, with each new array made on its devices, and no old one copied."""
    if isinstance(placement, OnMesh):
        arguments = devices.typed_for(placement.mesh, arguments)
    closed, shapes = jax.make_jaxpr(f, return_shape=True)(*arguments)
    # Weights that the module already has travel as arguments, not as compiled-in constants.
    inputs = list(closed.consts), jax.tree.leaves(arguments)
    results = closed.jaxpr.outvars
    given = zip(closed.jaxpr.constvars + closed.jaxpr.invars, chain(*inputs), strict=True)
    arrays = {id(name): array for name, array in given if isinstance(array, jax.Array)}
    shardings = placement.of_state(shapes)
    arrays |= _plain_numbers(closed.jaxpr, shardings)
    places = {id(name): place for place, name in enumerate(results) if id(name) not in arrays}
    # Drawing weights takes much scratch memory, so a large state gets its zeros only afterwards.
    fills = [e for e in closed.jaxpr.eqns if _is_fill(e)] if is_large(shapes) else []
    filled = {id(e.outvars[0]) for e in fills}
    new: list[Array] = []
    for operations, is_later in ((closed.jaxpr.eqns, False), (fills, True)):
        if now := [place for name, place in places.items() if (name in filled) == is_later]:
            jaxpr = closed.jaxpr.replace(eqns=operations, outvars=[results[i] for i in now])
            made = _run(without_dead_code(jaxpr), inputs, [shardings[i] for i in now], placement)
            arrays.update(zip((id(results[i]) for i in now), made, strict=True))
            new += [] if _repeats_draws(jaxpr) else made  # Run singly, one may be a mere view.
    leaves = [arrays[id(name)] for name in results]
    return Computed(jax.tree.unflatten(jax.tree.structure(shapes), leaves), new)


def _plain_numbers(jaxpr: Jaxpr, shardings: list[Any]) -> dict[int, jax.Array]:
    """The results that are plain numbers, such as a learning rate that the state holds.

    Left out of the program, they let models that differ in nothing else share it.
    """
    results: list[Any] = list(jaxpr.outvars)
    numbers = {id(name): name.val for name in results if isinstance(name, Literal)}
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("convert_element_type", "copy", "stage"):
            given: Any = equation.invars[0]
            number = given.val if isinstance(given, Literal) else numbers.get(id(given))
            if number is not None and is_float(given.aval):
                numbers[id(equation.outvars[0])] = np.asarray(number, given.aval.dtype)
    return {
        id(name): put(np.asarray(numbers[id(name)], name.aval.dtype), sharding)
        for name, sharding in zip(results, shardings, strict=True)
        if id(name) in numbers and is_float(name.aval)
    }


def _is_fill(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "broadcast_in_dim" and isinstance(equation.invars[0], Literal)


def _run(jaxpr: Jaxpr, inputs: PyTree, shardings: list[Any], placement: Placement) -> PyTree:
    def evaluate(consts: list[Array], leaves: list[Array]) -> list[jax.Array]:
        return [jnp.asarray(leaf) for leaf in jax.core.eval_jaxpr(jaxpr, consts, *leaves)]

    options = {"xla_backend_optimization_level": 1}
    program = CachedJit(evaluate, out_shardings=shardings, compiler_options=options)
    if isinstance(placement, OnMesh):
        made = program(*jax.tree.map(functools.partial(_free_to_move, placement.mesh), inputs))
    else:
        made = evaluate(*jax.device_put(inputs)) if _repeats_draws(jaxpr) else program(*inputs)
    return jax.block_until_ready(made)


def _repeats_draws(jaxpr: Jaxpr) -> bool:
    """Whether running operation by operation is quicker, as in a deep stack of equal layers.

    A whole program compiles each random draw anew. Singly, draws of one shape share a program.
    """
    draws = [e.params["shape"] for e, _ in equations(jaxpr) if e.primitive.name == "random_bits"]
    return len(draws) > _DRAWS_PER_SHAPE * len(set(draws))


def _free_to_move(mesh: Mesh, array: PyTree) -> PyTree:
    """An array that is tied to other devices than the mesh's would make `jit` refuse."""
    if getattr(array, "committed", False) and array.sharding.device_set != set(mesh.devices.flat):
        return jax.device_get(array)
    return array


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
        weights = self.adapter._info().known_weights()
        own = filter(None, map(devices.mesh_of, jax.tree.leaves(weights)))
        mesh = next(filter(devices.explicit_axes, own), None)
        return (
            self
            if mesh is None
            else self.given(*devices.typed_for(devices.automatic(mesh), weights))
        )

    def refrozen(self) -> "StartingWeights":
        """Follow what is now frozen on the user's module. Returns `self` if nothing changed."""
        new = StartingWeights(*self.adapter._refrozen(self.params, self.states))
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


Regroup: TypeAlias = Callable[[Params, States], Weights]


class Restart(NamedTuple):
    """A change of options, and the state that follows from it.

    Attributes:
        steps: The new steps.
        changes: The names of the options that were assigned.
        regroup: Sorts the weights anew, if the module's own layers have been frozen or unfrozen.
        rates: Where the old state holds its learning rates.
    """

    steps: Steps
    changes: Collection[str]
    regroup: Regroup | None
    rates: Collection[str]

    @property
    def is_needed(self) -> bool:
        return self._was_asked_for or self.regroup is not None

    def state_after(self, state: TrainState) -> TrainState:
        # Without `ema=`, those weights were the old optimizer's own.
        if "optimizer" in self.changes and self.steps.step_config.ema is None:
            state = state.replace(ema_params=None)
        new = self.steps.restart(state if self.regroup is None else _regrouped(self.regroup, state))
        if self._was_asked_for:
            return new
        old = by_path(state)
        return replace_by_path(new, {path: old[path] for path in self.rates})

    @property
    def _was_asked_for(self) -> bool:
        return "optimizer" in self.changes or "freeze" in self.changes


def _regrouped(regroup: Regroup, state: TrainState) -> TrainState:
    params, states = regroup(state.params, state.states)
    if (average := state.ema_params) is not None:
        average = regroup(average, state.states)[0]
    return state.replace(params=params, states=states, ema_params=average)
