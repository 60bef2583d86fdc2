"""What a save says of its model in plain words, and `describe`, which reads that."""

import functools
import importlib.metadata
import json
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from adapters._core.errors import quoted
from adapters._core.foreign import ForeignOptimizer
from adapters._core.injection import name_of
from adapters._runtime.engine import Engine
from adapters._saving.archive import Saved

_PACKAGES = {"jax": "jax", "optax": "optax", "adapters": "jax-adapters", "haiku": "dm-haiku"}
_PACKAGES |= {name: name for name in ("equinox", "flax", "keras", "torch", "transformers", "treex")}
_OPTIONS = (
    *("loss", "metrics", "optimizer", "accumulate_steps", "clip_norm", "ema", "freeze"),
    *("method", "pad", "precision", "preprocess"),
)


def of(engine: Engine) -> dict[str, Any]:
    """The `description` of the saved format."""
    given = vars(engine.config)
    options = {"module": repr(engine.start.adapter), "seed": engine.seed}
    options |= {name: given[name] for name in _OPTIONS}
    if not isinstance(given["optimizer"], str | None):  # Optax's would pass for a list.
        options["optimizer"] = named(given["optimizer"])
    options = json.loads(json.dumps(options, default=_as_option, skipkeys=True))
    used = [package for module, package in _PACKAGES.items() if module in sys.modules]
    versions = {package: number for package in used if (number := version(package))}
    return {"step": engine.state.number("step"), "options": options, "versions": versions}


def read(saved: Saved) -> dict[str, Any]:
    meta, own = saved.meta, saved.meta.get("description", {})
    if "step" not in own:  # Before version 3, only the arrays had it.
        own = {"step": int(saved.read_to_host({"step": saved.shapes["step"]})["step"])}
    options = own.get("options", {}) | {"use_ema": meta["use_ema"], "lora": meta.get("lora")}
    return {
        "step": own["step"],
        "metadata": meta.get("metadata"),
        "options": options,
        "versions": own.get("versions", {}) | {"format": saved.version},
        "columns": meta["columns"],
        "has_optimizer": meta["has_optimizer"],
        "trainable_only": bool(saved.omitted.keys() - saved.shapes.keys()),
    }


def checked_metadata(value: Any, place: str = "metadata") -> Any:
    """The user's metadata as JSON holds it. Raises for what would come back as something else."""
    if isinstance(value, Mapping):
        if odd := [key for key in value if not isinstance(key, str)]:
            raise TypeError(
                f"Nothing was written: {place} has the key {quoted(odd[0])}, and JSON has only "
                "text keys. Use str(key), or a list for names by number."
            )
        return {k: checked_metadata(item, f"{place}[{quoted(k)}]") for k, item in value.items()}
    if isinstance(value, list | tuple):
        return [checked_metadata(item, f"{place}[{i}]") for i, item in enumerate(value)]
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, str | int | float | None):
        raise TypeError(
            f"Nothing was written: {place} is a {type(value).__name__}, which JSON cannot hold. "
            "Use dicts, lists, text, numbers and None, as from .tolist() or str()."
        )
    return value


@functools.cache
def version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _as_option(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value)
    return value.tolist() if hasattr(value, "tolist") else named(value)


def named(given: Any) -> str:
    """A short text for a loss, metric or optimizer, or for a list or dict of them."""
    if isinstance(given, Mapping):
        return "{" + ", ".join(f"{key!r}: {named(item)}" for key, item in given.items()) + "}"
    if type(given) is tuple or isinstance(given, list):
        return "[" + ", ".join(map(named, given)) + "]"
    if given is None or isinstance(given, str | ForeignOptimizer):
        return repr(given)
    if type(given).__module__.startswith("optax"):  # Its optimizers do not know their names.
        return "optax"
    return name if isinstance(name := getattr(given, "name", None), str) else name_of(given)
