"""Running a function that makes a state, with as little compiling and memory as possible."""

import functools
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.sharding import Mesh

from adapters._core import meshes
from adapters._core.jaxprs import equations, without_dead_code
from adapters._core.platforms import is_large
from adapters._core.trees import Array, PyTree, is_float
from adapters._runtime.placement import OnMesh, Placement
from adapters._runtime.rows import put
from adapters._runtime.sharing import Shared
from adapters._step.state import TrainState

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
        arguments = meshes.typed_for(placement.mesh, arguments)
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
    program = Shared(evaluate, out_shardings=shardings, compiler_options=options)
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
