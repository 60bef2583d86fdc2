"""States with a batch axis, such as a cache, in a call with other rows than the first had."""

from collections.abc import Callable, Collection

import jax
import numpy as np

from adapters._core.added import collect, pass_on
from adapters._core.batch import Batch, count_rows
from adapters._core.contract import OutputStates
from adapters._core.errors import listing
from adapters._core.injection import Request
from adapters._core.paths import by_path, replace_by_path
from adapters._core.refusals import refuse
from adapters._core.state_use import state_use
from adapters._core.trees import States

Apply = Callable[[States, Request], OutputStates]
Init = Callable[[Request], OutputStates]


def with_any_rows(
    apply: Apply, init: Init, allow: Collection[str], states: States, request: Request
) -> OutputStates:
    """Call a module. A state whose shape does not suit the batch is made anew for this call."""
    if states is None:
        return apply(states, request)
    old, rows = by_path(states), count_rows(Batch((request.args, request.kwargs)))
    try:
        with collect() as added:
            out = apply(states, request)
    except Exception:
        if not (fresh := _resized(init, states, request, rows)):
            raise
    else:
        # A single row does not fail: it is broadcast against the state's.
        grew = rows == 1 and any(_rows(leaf) > 1 for leaf in jax.tree.leaves(out.preds))
        reshaped = _reshaped(out.states, states)
        fresh = _resized(init, states, request, rows) if grew or reshaped else {}
        if not (fresh or reshaped):
            pass_on(added)
            return out
    given = replace_by_path(states, fresh)
    out = apply(given, request)
    unfit = fresh.keys() | _reshaped(out.states, states).keys()
    read, written = state_use(lambda states: apply(states, request), given)
    if lost := sorted(unfit & read & written):
        refuse(
            "lost_state",
            allow,
            f"The module carries {listing(lost, 4)} from batch to batch, but this batch changes "
            f"the shape {np.shape(old[lost[0]])} to {np.shape(by_path(out.states)[lost[0]])}, "
            "so it would start afresh. Give all batches one size, and create the state for it.",
        )
    return out._replace(states=replace_by_path(out.states, {path: old[path] for path in unfit}))


def _rows(array: object) -> int:
    return (*getattr(array, "shape", ()), 1)[0]


def _reshaped(new: States, old: States) -> dict[str, jax.Array]:
    shapes = {path: np.shape(leaf) for path, leaf in by_path(old).items()}
    return {p: a for p, a in by_path(new).items() if np.shape(a) != shapes.get(p, np.shape(a))}


def _resized(init: Init, states: States, request: Request, rows: int) -> dict[str, jax.Array]:
    """The starting value of each state that has a batch axis and another shape for these inputs."""
    try:
        with collect():
            made = init(Request(request.args, request.kwargs, False, request.rng, True)).states
    except Exception:  # Then the fault lies elsewhere.
        return {}
    is_lent = not (request.args or request.kwargs)
    return {p: a for p, a in _reshaped(made, states).items() if is_lent or rows in a.shape}
