"""Losses, metrics, optimizers and callbacks of other libraries, and who turns them into ours."""

import pkgutil
from typing import Any, Literal, TypeAlias

from adapters._core.injection import without_partial

Kind: TypeAlias = Literal["loss", "metric", "optimizer", "callback"]

_translators: dict[tuple[str, Kind], str] = {}


def register_translator(package: str, kind: Kind, function: str) -> None:
    """Register a function by its name, `module:function`, so that nothing is imported yet."""
    _translators[package, kind] = function


def translated(kind: Kind, given: Any) -> Any:
    """Ours for an object that comes from a registered package. Anything else, as it is."""
    inner = without_partial(given)
    for owner in (inner, *type(inner).__mro__):
        package = str(getattr(owner, "__module__", "")).partition(".")[0]
        if (package, kind) in _translators:
            return pkgutil.resolve_name(_translators[package, kind])(given)
    return given
