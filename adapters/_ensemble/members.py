"""The values that tell an ensemble's members apart, for messages, legends and checkpoints."""

import itertools
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any, TypeVar

from adapters._core.errors import printable, quoted, shortened
from adapters._core.paths import by_path
from adapters._core.trees import Shapes, is_key

T = TypeVar("T")

MAX_MEMBERS = 10_000


class MemberNames:
    """Sequences of one length, by name. Member `i` has the `i`th of each.

    Attributes:
        labels: For each member, its values as they would be typed, such as "seed=0, rate=0.01".
        columns: For each name, all its values as one text.
    """

    def __init__(self, values: Mapping[str, Sequence[Any]]) -> None:
        texts = {name: list(map(_text, sequence)) for name, sequence in values.items()}
        self.columns = {name: f"[{', '.join(own)}]" for name, own in texts.items()}
        named = ([f"{printable(name)}={text}" for text in own] for name, own in texts.items())
        self.labels = tuple(", ".join(member) for member in zip(*named, strict=True))

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, number: int) -> str:
        return f"member {number} ({self.labels[number]})"

    def noted(self, number: int, f: Callable[..., T]) -> Callable[..., T]:
        """Wrap `f` so that its errors name this member."""

        def call(*arguments: Any, **named: Any) -> T:
            try:
                return f(*arguments, **named)
            except Exception as error:
                error.add_note(f"In {self.name(number)} of the ensemble.")
                raise

        return call

    def require_alike(self, what: str, trees: Sequence[Shapes]) -> None:
        """Raise unless each member's tree has the paths, shapes and dtypes of the first one's."""
        first, *others = map(_shapes_by_path, trees)
        for number, own in enumerate(others, 1):
            if list(own.items()) == list(first.items()):
                continue
            path = next((p for p in first | own if own.get(p) != first.get(p)), None)
            found = (
                f"{quoted(path or 'the output')} is {first.get(path, 'missing')} in "
                f"{self.name(0)}, but {own.get(path, 'missing')} in {self.name(number)}"
                if path is not None
                else f"{self.name(0)} and {self.name(number)} keep them in different orders"
            )
            raise ValueError(
                f"The members' {what} must have the same shapes: {found}. Members may differ in "
                "seed, starting weights and floating-point settings. For each size, kind of "
                "optimizer or set of metrics, make an Ensemble of its own."
            )


def values_by_name(given: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The keywords of `Ensemble`, checked."""
    if not given:
        raise TypeError(
            "Ensemble needs a sequence of values for build, one for each member, as in "
            "Ensemble(build, seed=range(8))."
        )
    for name, value in given.items():
        is_one = isinstance(value, str | bytes | Mapping | set | frozenset)
        if is_one or not isinstance(value, Iterable) or getattr(value, "ndim", None) == 0:
            raise TypeError(
                f"{name} must be a sequence with a value for each member, got {quoted(value)}. "
                f"To give all the same, pass functools.partial(build, {name}=...)."
            )
    values: dict[str, list[Any]] = {name: [] for name in given}
    for name in sorted(given, key=lambda name: not isinstance(given[name], Sized)):
        # An iterator may be endless, so it is read only one value further than the others go.
        others = () if isinstance(given[name], Sized) else filter(None, map(len, values.values()))
        most = min(others, default=MAX_MEMBERS)
        values[name] = list(itertools.islice(given[name], most + 1))
        if len(values[name]) > most:
            raise ValueError(
                f"{name} has more than {most:,} values. Each sequence must have one for each "
                f"member, of which an Ensemble has at most {MAX_MEMBERS:,}. To give all the "
                f"same, pass functools.partial(build, {name}=...)."
            )
    if len(set(map(len, values.values()))) > 1 or not all(values.values()):
        lengths = ", ".join(f"{name} has {len(own)}" for name, own in values.items())
        raise ValueError(
            f"Each sequence must have a value for each member, and at least one, but {lengths}. "
            "They are read side by side. For every combination, use itertools.product."
        )
    return values


def _text(value: Any) -> str:
    """A value as text that is the same in every process, and so holds no object's address."""
    if getattr(value, "shape", None) == () and not is_key(value):
        value = value.item()
    if isinstance(value, float):
        return f"{value:.6g}"
    if value is None or isinstance(value, numbers.Number | str):
        return quoted(value)
    if type(value) in (tuple, list):
        return shortened(f"({', '.join(map(_text, value))})", 60)
    return printable(getattr(value, "__name__", None) or f"<{type(value).__name__}>")


def _shapes_by_path(tree: Shapes) -> dict[str, str]:
    return {path: f"{leaf.dtype}{list(leaf.shape)}" for path, leaf in by_path(tree).items()}
