"""Gradients summed over several batches, to give exactly the gradient of all their rows.

The loss is a sum of weighted means, each over its own total weight, which is known only after
the last batch. So terms share a sum of gradients only where they are known to share a weight.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from adapters._core.trees import Params, cast_like, widen
from adapters._scoring.sums import ratio
from adapters._scoring.weighting import Weighted


class Group(NamedTuple):
    """Sums for the terms that share one weight."""

    grads: Params
    total: jax.Array
    weight: jax.Array


class Pending(NamedTuple):
    """What has been gathered since the last update."""

    batches: jax.Array
    groups: dict[str, Group]


def empty(names: Iterable[str] = (), trainable: Any = None) -> Pending:
    """Nothing gathered yet, with room for these groups."""
    zero, grads = jnp.zeros((), float), jax.tree.map(jnp.zeros_like, widen(trainable))
    return Pending(jnp.zeros((), jnp.int32), dict.fromkeys(names, Group(grads, zero, zero)))


def group(terms: Mapping[str, Weighted]) -> dict[str, Weighted]:
    """Merge the terms that share a weight."""
    members: dict[Any, list[str]] = {}
    for name, term in terms.items():
        members.setdefault((term.basis, term.source) if term.basis else name, []).append(name)
    return {
        "+".join(names): Weighted(sum(terms[name].total for name in names), terms[names[0]].weight)
        for names in members.values()
    }


def add(pending: Pending, terms: Mapping[str, Weighted], grads: Mapping[str, Any]) -> Pending:
    """Add one batch. `grads` are those of each group's mean."""
    groups = group(terms)

    def one(old: Group, new: Weighted, grad: Params) -> Group:
        summed = jax.tree.map(lambda sum_, g: sum_ + new.weight * g, old.grads, widen(grad))
        return cast_like(Group(summed, old.total + new.total, old.weight + new.weight), old)

    if pending.groups.keys() != groups.keys():
        raise ValueError(
            f"This batch weighs its loss terms as {list(groups)}, but the state has room for "
            f"{list(pending.groups)}. Give every batch of one update the same parts (labels and "
            "weights), and give Trainer.init such a batch too."
        )
    merged = {name: one(pending.groups[name], groups[name], grads[name]) for name in groups}
    return pending._replace(groups=merged)


def mean(pending: Pending) -> tuple[Any, jax.Array]:
    """The gradient and the loss of all that was gathered."""
    groups = list(pending.groups.values())
    scaled = [jax.tree.map(lambda g, w=one.weight: ratio(g, w), one.grads) for one in groups]
    loss = sum(ratio(one.total, one.weight) for one in groups)
    return jax.tree.map(lambda *parts: sum(parts), *scaled), jnp.asarray(loss)


def no_value_fn(params: Params) -> Any:
    """Stands in for the loss function that a line search would call."""
    raise ValueError(
        "This optimizer evaluates the loss again, which needs all the rows at once. "
        "Use accumulate_steps=1 with a larger batch_size."
    )
