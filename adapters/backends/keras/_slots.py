"""A Keras optimizer's variables, as a pytree whose keys do not depend on the process."""

import collections
import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import keras

from adapters._core.paths import unused_name
from adapters._core.trees import PyTree
from adapters.backends.keras import _private
from adapters.backends.keras._copy import Copy


class _Name(str):
    """Each is an object of its own, so a variable that is named after a weight shows which."""


def weight_like(path: str, value: jax.Array) -> keras.Variable:
    """A variable with this path in Keras, by which some optimizers choose what to do with it."""
    *scopes, name = filter(None, (path or "weight").split("/"))
    with contextlib.ExitStack() as stack:
        for scope in scopes:
            stack.enter_context(keras.name_scope(scope))
        return keras.Variable(value, name=_Name(name))


def build(optimizer: keras.Optimizer, weights: Mapping[str, keras.Variable]) -> dict[str, PyTree]:
    """Build an optimizer, and return its variables in the layout of the saved state.

    "slots" has those that belong to a weight, by their name and then its path, so they are sharded
    as it is. A learning rate is under "hyperparams", as in Optax. "variables" lists the others.
    """
    paths, add = {id(w): path for path, w in weights.items()}, optimizer.add_variable_from_reference
    slots: dict[str, dict[str, keras.Variable]] = {}

    def add_slot(reference_variable: Any, name: str | None = None, *args: Any, **more: Any) -> Any:
        slot = add(reference_variable, name, *args, **more)
        if (path := paths.get(id(reference_variable))) is not None:
            taken = [other for other in slots if path in slots[other]]
            slots.setdefault(unused_name(name or "slot", taken), {})[path] = slot
        return slot

    optimizer.add_variable_from_reference = add_slot
    optimizer.build(list(weights.values()))
    optimizer.built = True
    del optimizer.add_variable_from_reference
    layout: dict[str, PyTree] = {"slots": slots}
    if isinstance(rate := getattr(optimizer, "learning_rate", None), keras.Variable):
        layout["hyperparams"] = {"learning_rate": rate}
    placed = set(map(id, jax.tree.leaves(layout)))
    return layout | {"variables": [v for v in optimizer.variables if id(v) not in placed]}


def by_owner(
    variables: list[keras.Variable], weights: Mapping[str, keras.Variable]
) -> dict[tuple[str | None, int], keras.Variable]:
    """Variables that are no slots, by the path of the weight that each is named after, if any."""
    owners = {id(weight.name): path for path, weight in weights.items()}
    counts: collections.Counter[str | None] = collections.Counter()
    found = {}
    for variable in variables:
        counts[owner := owners.get(id(variable.name))] += 1
        found[owner, counts[owner]] = variable
    return found


def unbuilt(optimizer: keras.Optimizer) -> keras.Optimizer:
    """A copy as it was before its first step, apart from the learning rate."""
    result, trial = Copy(optimizer), Copy(optimizer)
    pairs = zip(result.parts, trial.parts, strict=True)
    built = [pair for pair in pairs if isinstance(pair[0], keras.Optimizer) and pair[0].built]
    if not built:
        return result.root
    for ours, twice_built in built:
        ours.built = twice_built.built = False
    jax.eval_shape(lambda: trial.root.build(_private.built_for(trial.root)))
    for ours, twice_built in built:  # A second build has shown how many variables one makes.
        variables = _private.own_variables(ours)
        made = len(_private.own_variables(twice_built)) - len(variables)
        _private.forget(ours, variables[len(variables) - made :])
        variables[0].assign(0)
    return result.root
