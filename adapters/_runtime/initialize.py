"""Running a function that makes a state, where compiling takes far longer than running."""

import functools
from collections.abc import Callable
from itertools import chain

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr
from jax.sharding import Mesh

from adapters._core.jaxprs import equations, without_dead_code
from adapters._core.trees import Array, PyTree
from adapters._runtime.placement import OnMesh, Placement
from adapters._step.state import TrainState

# Compiling one draw alone, with the operations around it, costs about as much as this many do
# in a whole program.
_DRAWS_PER_SHAPE = 8


def compute_in_place(
    f: Callable[..., TrainState], arguments: PyTree, placement: Placement
) -> TrainState:
    """`f(*arguments)`, with each array born where it belongs. Those that it hands on stay as is."""
    closed, shapes = jax.make_jaxpr(f, return_shape=True)(*arguments)
    # Weights that the module already has travel as arguments, not as compiled-in constants.
    inputs = list(closed.consts), jax.tree.leaves(arguments)
    results = closed.jaxpr.outvars
    given = zip(closed.jaxpr.constvars + closed.jaxpr.invars, chain(*inputs), strict=True)
    arrays = {id(name): array for name, array in given if isinstance(array, jax.Array)}
    places = {id(name): place for place, name in enumerate(results) if id(name) not in arrays}
    jaxpr = without_dead_code(closed.jaxpr.replace(outvars=[results[i] for i in places.values()]))

    def evaluate(consts: list[Array], leaves: list[Array]) -> list[jax.Array]:
        return [jnp.asarray(leaf) for leaf in jax.core.eval_jaxpr(jaxpr, consts, *leaves)]

    shardings = list(map(placement.of_state(shapes).__getitem__, places.values()))
    options = {"xla_backend_optimization_level": 1}
    program = jax.jit(evaluate, out_shardings=shardings, compiler_options=options)
    if isinstance(placement, OnMesh):
        made = program(*jax.tree.map(functools.partial(_free_to_move, placement.mesh), inputs))
    else:
        made = evaluate(*jax.device_put(inputs)) if _repeats_draws(jaxpr) else program(*inputs)
    arrays.update(zip(places, made, strict=True))
    return jax.tree.unflatten(jax.tree.structure(shapes), [arrays[id(name)] for name in results])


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
