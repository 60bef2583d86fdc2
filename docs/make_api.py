"""Write docs/reference/api.md from the docstrings: `nox -s docs`."""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from adapters import Model

MODULES = [
    "adapters",
    "adapters.losses",
    "adapters.metrics",
    "adapters.callbacks",
    "adapters.nn",
    "adapters.sklearn",
    "adapters.testing",
    "adapters.backends.haiku",
    "adapters.backends.equinox",
]
PAGE = Path(__file__).parent / "reference" / "api.md"


def public() -> Iterator[tuple[str, Any]]:
    """Every name that an `__all__` lists."""
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"{module.__name__}.{name}", value


def members(cls: Any) -> Iterator[tuple[str, Any]]:
    """The methods and properties that a class adds to its bases, rather than overrides."""
    owners = cls.__mro__ if cls is Model else (cls,) if inspect.isclass(cls) else ()
    for name, value in (member for owner in owners for member in vars(owner).items()):
        is_code = inspect.isfunction(value) or isinstance(value, property)
        if is_code and value.__doc__ and (not name.startswith("_") or name == "__call__"):
            yield name, value


def signature(value: Any) -> inspect.Signature:
    """Without annotations and `self`."""
    if inspect.isclass(value) and inspect.isfunction(value.__init__):
        value = value.__init__  # Rather than a __new__ that takes anything.
    elif inspect.isclass(value) and issubclass(value, Exception):  # It publishes no signature.
        return inspect.Signature()
    parameters = inspect.signature(value).parameters.values()
    return inspect.Signature(
        [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    )


def spelled(value: Any) -> str:
    """A signature as text that is the same in every process."""
    if isinstance(value, property):
        return ""
    parameters = [
        p.replace(default=_Name(p.default.__name__)) if _is_named(p.default) else p
        for p in signature(value).parameters.values()
    ]
    return str(inspect.Signature(parameters))


class _Name(str):
    __repr__ = str.__str__


def _is_named(default: Any) -> bool:
    return default is not inspect.Parameter.empty and hasattr(default, "__name__")


def markdown(docstring: str) -> str:
    """Turn the sections of a docstring into lists, and its examples into code blocks."""
    parts = []
    for paragraph in re.split(r"\n\n(?=\S)", docstring):
        title, _, body = paragraph.partition("\n")
        if title in ("Args:", "Attributes:", "Raises:"):
            items = re.split(r"\n(?=    \S)", body)
            pairs = (" ".join(item.split()).split(": ", 1) for item in items)
            parts += [title] * (title != "Args:")
            parts.append("\n".join(f"- `{name}`: {text}" for name, text in pairs))
        elif title == "Returns:":
            parts.append(" ".join(paragraph.split()))
        else:
            parts.append(f"```pycon\n{paragraph}\n```" if title.startswith(">>>") else paragraph)
    return "\n\n".join(parts)


def render() -> str:
    parts = ["# API reference", "Generated from the docstrings by `nox -s docs`."]
    seen: dict[int, str] = {}
    for name, value in public():
        parts.append(f"## `{name}`")
        if id(value) in seen:
            parts.append(f"The same as `{seen[id(value)]}`.")
            continue
        seen[id(value)], short = name, name.rpartition(".")[2]
        parts += [f"`{short}{spelled(value)}`", markdown(inspect.getdoc(value) or "")]
        for member, code in members(value):
            parts += [
                f"### `{short}.{member}{spelled(code)}`",
                markdown(inspect.getdoc(code) or ""),
            ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
