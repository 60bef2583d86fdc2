"""What some of Optax's optimizers ask of the loop around them. Each is known by its state."""

import contextlib
import copy
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

import jax
import optax
from optax import contrib

from adapters._core.errors import listing
from adapters._core.paths import above, by_path, join, replace_by_path
from adapters._core.trees import Params, PyTree, conjugate, widen


class LossAt(NamedTuple):
    """The loss, and the loss as a function of the params, for optimizers that ask for them."""

    value: jax.Array | None = None
    value_fn: Callable[[Params], jax.Array] | None = None

    def after(self, change: Callable[[Params], Params]) -> "LossAt":
        """The same, for params that first go through `change`."""
        f = self.value_fn
        return self if f is None else LossAt(self.value, lambda params: f(change(params)))


def _states_of(kinds: Any, opt_state: PyTree) -> Iterator[Any]:
    """The states of these kinds at any depth, the outermost first."""
    for node in jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, kinds)):
        if isinstance(node, kinds):
            yield node
            yield from _states_of(kinds, tuple(node))


def has(kinds: Any, opt_state: PyTree) -> bool:
    return any(True for _ in _states_of(kinds, opt_state))


def start(optimizer: optax.GradientTransformation, params: Params) -> PyTree:
    """The optimizer's first state."""
    if getattr(optimizer.init, "__module__", None) == optax.lookahead.__module__:
        params = params if _is_pair(params) else optax.LookaheadParams.init_synced(params)
    try:
        state = optimizer.init(params)
    except AttributeError:  # GaLore takes None for a weight, and gives no state to know it by.
        state = optimizer.init(_without_none(params))
    if has(optax.LookaheadState, state) and not (_is_pair(params) or _ends_in_lookahead(state)):
        raise ValueError(
            "optax.lookahead must come last and outermost, since its updates may not be changed. "
            "Put the other transformations inside it. For a part of the weights, pass a dict: "
            "optimizer={'part': optax.lookahead(...), '*': ...}."
        )
    return state


def step(
    optimizer: Any, state: PyTree, grads: Params, params: Params, loss: LossAt, slow: Params
) -> tuple[Params, Params | None, PyTree]:
    """The new params, a lookahead's new `slow` ones, and the new state."""
    if has(contrib.GaLoreState, state):
        grads, params, slow = map(_without_none, (grads, params, slow))
    extra = _extra_arguments(state, grads, loss)
    paired = looks_ahead(state, params)
    params = optax.LookaheadParams(params, slow) if paired else params
    change, state = optimizer.update(grads, state, params, **extra)
    new: Any = optax.apply_updates(params, change)
    return (new.fast, new.slow, state) if paired else (new, None, state)


def evaluates_elsewhere(opt_state: PyTree, params: Params) -> bool:
    """Whether predictions should use other weights than those that the gradient is taken at."""
    return looks_ahead(opt_state, params) or bool(_elsewhere(opt_state))


def looks_ahead(opt_state: PyTree, params: Params) -> bool:
    return has(optax.LookaheadState, opt_state) and not _is_pair(params)


def evaluation_point(opt_state: PyTree, params: Params) -> dict[str, jax.Array]:
    """By path, schedule-free's average, and SAM's weights from before its adversarial steps."""
    point = by_path(widen(params))
    for state in _elsewhere(opt_state):
        is_sam = isinstance(state, contrib.SAMState)
        for path, other in by_path(state.cache if is_sam else state.z).items():
            if path not in point or point[path].shape != other.shape:
                raise ValueError(
                    f"{'sam' if is_sam else 'schedule_free'} is evaluated at weights of its own, "
                    "which a wrapper such as optax.flatten has reshaped. Put that inside it."
                )
            if is_sam:
                point[path] = jax.numpy.where(state.steps_since_sync == 0, point[path], other)
            else:
                own = state._replace(z=other)
                point[path] = contrib.schedule_free_eval_params(own, point[path])
    return point


def require_batch_gradient(opt_state: PyTree) -> None:
    """Raise for an optimizer that the standard step's gradient would make nonsense of."""
    if has(contrib.DifferentiallyPrivateAggregateState, opt_state):
        raise ValueError(
            "dpsgd and differentially_private_aggregate need one gradient for each row, and this "
            "step has one for the batch. Subclass adapters.Trainer with a train_step that passes "
            "the result of jax.vmap(jax.grad(...)) to self.apply_gradients."
        )


def _extra_arguments(state: PyTree, grads: Params, loss: LossAt) -> dict[str, Any]:
    value, value_fn = loss
    if value_fn is not None and has(contrib.SAMState, state):  # It accepts no other.
        return {"grad_fn": lambda params, _: conjugate(jax.grad(value_fn)(params))}
    extra: dict[str, Any] = {} if value is None else {"value": value, "grad": grads}
    if value_fn is not None:
        extra["value_fn"] = value_fn
        extra |= {"obj_fn": value_fn} if has(contrib.SophiaState, state) else {}
    return extra


def _elsewhere(opt_state: PyTree) -> list[Any]:
    found = _states_of((contrib.ScheduleFreeState, contrib.SAMState), opt_state)
    return [state for state in found if getattr(state, "cache", True) is not None]


def _ends_in_lookahead(state: PyTree) -> bool:
    if type(state) is tuple and state:  # A chain.
        return _ends_in_lookahead(state[-1])
    if hasattr(state, "hyperparams"):
        return _ends_in_lookahead(state.inner_state)
    return isinstance(state, optax.LookaheadState)


def _is_pair(params: Params) -> bool:
    """Whether a custom step keeps lookahead's two sets of weights itself."""
    return isinstance(params, optax.LookaheadParams)


def _without_none(tree: PyTree) -> PyTree:
    masked = optax.MaskedNode()
    return jax.tree.map(lambda a: masked if a is None else a, tree, is_leaf=lambda a: a is None)


def repaired(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """An equal optimizer with two repairs, made in a copy of the closures that hold its parts.

    Its masks and labels go by path. Optax needs them in the very structure of the params, but users
    make them from their framework's own tree, which has the same paths in other containers. The
    params cannot give way, since their structure is that of the saved optimizer state.

    And `MultiSteps` gets `value=` and the like, which Optax's wrappers would keep from it.
    """
    copies: dict[int, Any] = {}

    def of(value: Any, name: object = None) -> Any:
        is_mask = name in ("mask", "param_labels", "weight_decay_mask", "trust_ratio_mask")
        if is_mask and not isinstance(value, optax.GradientTransformation | optax.MultiSteps):
            return value if value is None or type(value) is bool else functools.partial(_for, value)
        if id(value) not in copies:
            copies[id(value)] = value  # A closure may hold itself.
            copies[id(value)] = rebuilt(value)
        return copies[id(value)]

    def rebuilt(old: Any) -> Any:
        parts = _parts(old)
        new = {name: of(part, name) for name, part in parts.items()}
        if isinstance(old, FunctionType) and old.__qualname__.startswith("with_extra_args_support"):
            for update in (getattr(part, "update", None) for part in new.values()):
                if isinstance(getattr(update, "__self__", None), optax.MultiSteps):
                    return update
        return old if all(map(operator.is_, new.values(), parts.values())) else _with(old, new)

    return of(optax.with_extra_args_support(optimizer))


def _parts(holder: Any) -> dict[Any, Any]:
    """What an optimizer, or a piece of one, holds."""
    if isinstance(holder, FunctionType) and (holder.__module__ or "").startswith("optax."):
        with contextlib.suppress(ValueError):  # A name that was never bound.
            cells = (cell.cell_contents for cell in holder.__closure__ or ())
            return dict(zip(holder.__code__.co_freevars, cells, strict=True))
    if isinstance(holder, MethodType):
        return {"self": holder.__self__}
    if isinstance(holder, optax.MultiSteps):
        return vars(holder)
    if type(holder) in (tuple, list) or isinstance(holder, optax.GradientTransformation):
        return dict(enumerate(holder))
    return holder if type(holder) is dict else {}


def _with(holder: Any, parts: dict[Any, Any]) -> Any:
    """A copy with other `_parts`."""
    if isinstance(holder, FunctionType):
        cells = tuple(map(CellType, parts.values()))
        new = FunctionType(holder.__code__, holder.__globals__, None, holder.__defaults__, cells)
        new.__kwdefaults__ = holder.__kwdefaults__
        return new
    if isinstance(holder, MethodType):
        return MethodType(holder.__func__, parts["self"])
    if isinstance(holder, optax.MultiSteps):
        vars(other := copy.copy(holder)).update(parts)
        return other
    if isinstance(holder, optax.GradientTransformation):
        return type(holder)(*parts.values())
    return parts if isinstance(holder, dict) else type(holder)(parts.values())


def _for(mask: Any, params: Params) -> PyTree:
    """A mask, or the one that a function gives, in a structure that fits these params."""
    # A mask that was made from an Equinox module can be called too, but is no function.
    paths, is_tree = list(by_path(params)), not jax.tree_util.all_leaves([mask])
    if callable(mask) and not (is_tree and (not paths or _entries(mask, paths))):
        mask = mask(params)
    with contextlib.suppress(ValueError, TypeError):
        jax.tree.map(lambda *_: None, mask, params)
        return mask
    entries = _entries(mask, paths)
    if missing := [path for path in paths if path not in entries]:
        raise ValueError(
            f"The optimizer's mask or labels have no entry for {listing(missing)}, only for "
            f"{listing(by_path(mask))}. Make them from model.params, or pass a function of the "
            "params, such as mask=lambda params: jax.tree.map(lambda p: p.ndim > 1, params)."
        )
    return replace_by_path(params, entries)


def _entries(mask: PyTree, paths: list[str]) -> dict[str, Any]:
    """The mask's entry for each path that has one, or lies below one that has."""
    given = by_path(mask)  # Flax's variables hold their array as `value`.
    given = {path.removesuffix("/value"): entry for path, entry in given.items()} | given

    def matched(extra: str, stage: str) -> dict[str, Any]:
        found = {}
        for path in paths:
            own = path.removeprefix(stage)
            names = (join(extra, layer) for layer in (own, *above(own)) if layer)
            if nearest := next((name for name in names if name in given), None):
                found[path] = given[nearest]
        return found

    # The mask may be made from all of linen's variables, be put in a list, or be for one stage.
    stages = {path.partition("/")[0] + "/" for path in paths}
    extras = ["", "params", *["0"] * (type(mask) is list and len(mask) == 1)]
    tries = itertools.product(extras, ["", *stages] if len(stages) == 1 else [""])
    return max(itertools.starmap(matched, tries), key=len)
