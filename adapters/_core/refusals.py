"""`allow=`: the way out of those refusals that no other argument answers."""

from collections.abc import Collection, Iterable
from typing import Literal, TypeAlias, get_args

from adapters._core.errors import check_choice

Name: TypeAlias = Literal[
    "batch_statistics",
    "changed_run",
    "dropout",
    "lost_state",
    "nonfinite_state",
    "other_preprocess",
    "skipped_override",
    "unweighted",
]
Allow: TypeAlias = str | Iterable[str] | None


def allowed(given: Allow) -> tuple[str, ...]:
    """The names that the user gave as `allow=`, checked."""
    several = isinstance(given, Iterable) and not isinstance(given, str)
    names = [] if given is None else list(given) if several else [given]
    for name in names:
        check_choice("allow", name, get_args(Name))
    return tuple(map(str, dict.fromkeys(names)))


def refuse(name: Name, allow: Collection[str], message: str) -> None:
    """Raise with this message, unless the user has allowed what it describes."""
    if name not in allow:
        raise ValueError(f"{message} If you mean it, pass Model(..., allow={name!r}).")
