"""A dict that holds a batch's inputs, labels and weights together."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import jax

from adapters._core.trees import PyTree

Names = str | tuple[str, ...] | None

LABEL_KEYS = ("labels", "label")


class Keys(NamedTuple):
    """Which keys or columns are the labels, and which the weights."""

    y: Names = None
    sample_weight: Names = None

    def names(self) -> list[str]:
        return [name for part in self for name in ([part] if isinstance(part, str) else part or ())]


@jax.tree_util.register_pytree_with_keys_class
class Rest(dict[str, Any]):
    """The inputs in a batch's dict, once the keys `taken` have become the labels and weights."""

    def __init__(self, items: Any = (), taken: Keys | None = None) -> None:
        super().__init__(items)
        self.taken = taken or Keys()

    def whole(self, y: PyTree, sample_weight: PyTree) -> dict[str, Any]:
        """The original dict, with the labels and weights put back."""
        parts = dict(self)
        for names, part in zip(self.taken, (y, sample_weight), strict=True):
            if names and part is not None:
                parts |= {names: part} if isinstance(names, str) else part
        return parts

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, PyTree]], tuple[Any, ...]]:
        names = tuple(sorted(self))
        return [(jax.tree_util.DictKey(name), self[name]) for name in names], (names, self.taken)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], parts: Iterable[PyTree]) -> Self:
        return cls(zip(static[0], parts, strict=True), static[1])


def without_labels(x: Mapping[str, Any], inputs: Iterable[str]) -> dict[str, Any]:
    """`x`, less any labels that are not among a module's inputs."""
    unwanted = set(LABEL_KEYS).difference(inputs)
    return {key: value for key, value in x.items() if key not in unwanted}
