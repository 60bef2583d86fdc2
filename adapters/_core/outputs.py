"""Outputs by name, and the loss that a module such as a Transformers model computes itself."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self

import jax

from adapters._core.trees import Preds, PyTree, static

LOGITS, LOSS, _OWN_LOSS = "logits", "loss", "<own loss>"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OwnLoss:
    """A module's loss, taken apart so that it can be weighed and summed over batches.

    Attributes:
        terms: By name, values and their weights or None. The loss is the sum of their means. The
            values have the batch's rows, or else are one mean, whose weight is its count.
        y_true: The labels as the loss reads them, if that is known; `y_pred`, the logits.
        ignore_label: If the labels are class numbers, the one that does not count.
        shift: How many of the first labels of each row it leaves out, as a causal model does.
        crossentropy: The name, label smoothing and factor of a term that is just that, on `y_pred`.
    """

    terms: dict[str, tuple[jax.Array, jax.Array | None]]
    y_true: jax.Array | None = None
    y_pred: jax.Array | None = None
    ignore_label: int | None = static(default=None)
    shift: int = static(default=0)
    crossentropy: tuple[str, float, float] | None = static(default=None)

    def aligned(self, sample_weight: PyTree) -> PyTree:
        """Weights for the user's labels, moved to where the loss reads those labels."""
        if not self.shift or self.y_true is None or getattr(sample_weight, "ndim", 0) != 2:
            return sample_weight
        end = self.y_true.shape[1] + self.shift - sample_weight.shape[1]
        return jax.lax.pad(
            sample_weight, sample_weight.dtype.type(0), [(0, 0, 0), (-self.shift, end, 0)]
        )


@jax.tree_util.register_pytree_with_keys_class
class Outputs(dict[str, Any]):
    """A dict whose items are also attributes, and can be taken by position."""

    own_loss: OwnLoss | None = None

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no output {name!r}. The outputs are: {list(self)}.")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int | slice):
            return tuple(self.values())[key]
        raise KeyError(key)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, PyTree]], tuple[str, ...]]:
        parts = self if self.own_loss is None else self | {_OWN_LOSS: self.own_loss}
        return [(jax.tree_util.DictKey(name), part) for name, part in parts.items()], tuple(parts)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], parts: Iterable[PyTree]) -> Self:
        outputs = cls(zip(names, parts, strict=True))
        outputs.own_loss = outputs.pop(_OWN_LOSS, None)
        return outputs


def own_loss_of(preds: Preds) -> OwnLoss | None:
    return preds.own_loss if isinstance(preds, Outputs) else None


def without_own_loss(preds: Preds, *names: str) -> Preds:
    """The outputs that users see. If there is an own loss, those with these `names` go with it."""
    if own_loss_of(preds) is None:
        return preds
    return Outputs({name: part for name, part in preds.items() if name not in names})


def has_logits(preds: Preds) -> bool:
    """Whether a loss or metric that scores one array, and names no output, reads `LOGITS`."""
    return isinstance(preds, Outputs) and LOGITS in preds


def logits_or_all(preds: Preds) -> Preds:
    return preds[LOGITS] if has_logits(preds) else preds
