"""How a run is set up, so that a `fit` can tell whether a folder holds its own checkpoints."""

import contextlib
import functools
import importlib.metadata
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from adapters._core.devices import platform
from adapters._core.paths import by_path
from adapters._core.trees import shapes_of
from adapters._data.source import Source
from adapters._jaxpr.analysis import outlines
from adapters._loops.validation import Validation
from adapters._runtime.engine import Engine
from adapters._runtime.link import ITERATIONS
from adapters._runtime.programs import TrainProgram
from adapters._saving import archive, hyperparams
from adapters._saving.manifest import Entry
from adapters._saving.schema import OrNull, Predicate, Schema

Setup = dict[str, Any]
"""Plain values, in the groups that docs/file-format.md lists."""


def _is_number(text: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        return isinstance(float(text), float)
    return False


FORM: Schema = {
    "options": {"*": str},
    "training": {"*": int},
    "validation": OrNull({"*": int}),
    "injected": OrNull({"*": str}),
    "parts": {"*": {"numbers": [Predicate("a number", _is_number)], "checksum": int}},
    "traced_with": str,
    "start?": OrNull({"steps": [int], "loaded": str}),
}
_OPTIONS = ("ema", "accumulate_steps", "precision")
_PACKAGES = ("dm-haiku", "equinox", "flax", "keras", "treex")


def describe(
    engine: Engine,
    program: TrainProgram,
    arguments: Mapping[str, object],
    train: Source,
    validation: Validation | None,
) -> Setup:
    """The setup of a run. The `arguments` are those of `fit` that bear on the result."""
    options = {name: engine.options[name] for name in _OPTIONS} | dict(arguments)
    options |= {f"the ensemble's {name}": own for name, own in engine.roster.columns.items()}
    options["precision"] = options["precision"] or "float32"
    jaxpr, batch = program.traced.jaxpr, shapes_of(jax.tree.leaves(train.sample))
    parts = {} if jaxpr is None else outlines(jaxpr)
    with engine.state.borrowed() as state:
        specs = sorted({str(getattr(leaf.sharding, "spec", "")) for leaf in jax.tree.leaves(state)})
    counts = {path: engine.state.number(path) for path in counters(engine)}
    # These change how the same run is traced.
    versions = jax.__version__, optax.__version__, *map(_version, _PACKAGES), _own_code()
    devices = platform(), jax.devices()[0].device_kind, jax.device_count(), jax.process_count()
    modes = bool(engine.options["remat"]), engine.options["on_nonfinite"], jaxpr is None
    return {
        "options": {k: "a function" if callable(v) else str(v) for k, v in options.items()},
        "training": train.identity(),
        "validation": None if validation is None else validation.identity(),
        "injected": hyperparams.as_text(hyperparams.chosen(engine)),
        "parts": {name: part._asdict() for name, part in parts.items()},
        "traced_with": str((*versions, *devices, specs, *modes, batch)),
        "start": {"steps": steps_in(counts), "loaded": _loaded(engine)},
    }


def counters(engine: Engine) -> list[str]:
    """Where the state counts steps. A Keras model that is wrapped anew brings its optimizer's."""
    if engine.link and ITERATIONS in engine.state.paths:
        return ["step", ITERATIONS]
    return ["rest/step" if engine.roster else "step"]


def steps_in(counts: Mapping[str, Any]) -> list[int]:
    return [int(step) for count in counts.values() for step in np.ravel(count)]


def member_steps(engine: Engine) -> list[tuple[Engine, int]]:
    """A model, or each member of an ensemble, with its step."""
    steps = np.ravel(engine.state.number(counters(engine)[0])).tolist()
    return list(zip(engine.members, steps, strict=True))


def other_start(began: Setup, start: Setup) -> Iterator[str]:
    """Why a model at this `start` is not the one that a run `began` with, if it is not."""
    if began == start:
        return
    if began["steps"] != (steps := start["steps"]):
        yield f"this model, at step {max(steps)}, is not as that run began or ended"
    elif began["loaded"]:
        own = "other ones" if start["loaded"] else "loaded none"
        yield f"it began with loaded weights, and this model has {own}"
    else:
        yield "this model has loaded weights, and that run began without any"


def differences(old: Setup, new: Setup) -> Iterator[str]:
    """A clause for each setting that both setups have, with different values."""
    options = [f"{key} was {a}, and is now {b}" for key, a, b in _changed(old, new, "options")]
    yield from options
    # In other circumstances, only an optimizer's numbers stay, and others may join them.
    alike = not options and old["traced_with"] == new["traced_with"]
    if alike and ("preprocess" in old["parts"]) != ("preprocess" in new["parts"]):
        yield "only one of the two has preprocess"
    for name, before, now in _changed(old, new, "parts"):
        is_optimizer = name.startswith("optimizer")
        what = (
            f"the {name}" + ", or its learning rate or the length of its schedule," * is_optimizer
        )
        what += ", or its weight," * name.startswith("loss")
        gone, come = _numbers_only_in(before, now), _numbers_only_in(now, before)
        if (gone or come) and (alike or (is_optimizer and gone and come)):
            yield f"{what} has other numbers in it ({gone or 'none'} then, {come or 'none'} now)"
        elif alike and before["checksum"] != now["checksum"]:
            yield f"{what} computes something else"


def differences_of_data(old: Setup, new: Setup) -> Iterator[str]:
    if parts := [key for key, _, _ in _changed(old, new, "training")]:
        yield f"it was trained on other data, which differs in {' and '.join(parts)}"
    if parts := [key for key, _, _ in _changed(old, new, "validation")]:
        yield f"its validation data differs in {' and '.join(parts)}"
    elif (old["validation"] is None) != (new["validation"] is None):
        yield "only one of the two has validation data"


def _loaded(engine: Engine) -> str:
    """A checksum of the weights that were loaded and have not trained since, or "" if none.

    Other weights may be drawn anew in each process, and so may all that is learned from them.
    """
    entries: dict[str, Entry] = {}
    for number, (member, step) in enumerate(member_steps(engine)):
        if paths := member.loaded(step):
            with member.state.borrowed() as state:
                arrays = {p: a for p, a in by_path(state.params, "params").items() if p in paths}
                entries |= {f"{number}/{p}": archive.describe(p, a) for p, a in arrays.items()}
    return archive.digest(entries) if entries else ""


@functools.cache
def _version(package: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None


@functools.cache
def _own_code() -> int:
    """A checksum of this package, whose tracing also changes between two releases."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return zlib.crc32(b"".join(file.read_bytes() for file in files))


def _changed(old: Setup, new: Setup, group: str) -> list[tuple[str, Any, Any]]:
    before, now = old[group] or {}, new[group] or {}
    return [(key, before[key], now[key]) for key in now if before.get(key, now[key]) != now[key]]


def _numbers_only_in(part: dict[str, Any], other: dict[str, Any]) -> str:
    """A few of the numbers that one part has and the other lacks. Machines may round otherwise."""
    theirs = np.array(other["numbers"], float)
    own = [n for n in part["numbers"] if not np.isclose(float(n), theirs, 2e-5, 0, True).any()]
    return ", ".join(map(str, own[:4]))
