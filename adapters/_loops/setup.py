"""How a run is set up, so that a resumed one can say what has changed."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax

from adapters._core.platforms import platform
from adapters._core.scopes import outlines
from adapters._core.text import printable, shortened
from adapters._core.trees import shapes_of
from adapters._data.source import Source
from adapters._loops.validation import Validation
from adapters._runtime.engine import Engine
from adapters._runtime.training import TrainProgram
from adapters._storage.forms import Form, OrNull

Setup = dict[str, Any]
"""Plain values, in the groups that docs/file-format.md lists."""

FORM: Form = {
    "options": {"*": str},
    "training": {"*": int},
    "validation": OrNull({"*": int}),
    "injected": OrNull({"*": str}),
    "parts": {"*": {"numbers": [str], "checksum": int}},
    "traced_with": str,
}
_OPTIONS = ("ema", "accumulate_steps", "precision")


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
    circumstances = jax.__version__, optax.__version__, platform(), jax.device_count()
    return {
        "options": {k: "a function" if callable(v) else str(v) for k, v in options.items()},
        "training": train.identity(),
        "validation": None if validation is None else validation.identity(),
        "injected": injected(engine),
        "parts": {name: p._asdict() for name, p in parts.items() if not name.startswith("metric")},
        "traced_with": str((*circumstances, bool(engine.options["remat"]), batch)),
    }


def injected(engine: Engine) -> dict[str, str]:
    """The hyperparameters that `optax.inject_hyperparams` keeps in the optimizer's state."""
    paths = [path for path in engine.state.paths if re.match("opt_state/(.*/)?hyperparams/", path)]
    values = {p.removeprefix("opt_state/"): np.ravel(engine.state.number(p)) for p in paths}
    return {path: " ".join(f"{n:.6g}" for n in numbers) for path, numbers in values.items()}


def differences(old: Setup, new: Setup) -> list[str]:
    """A clause of a warning for each entry that both setups have, with different values."""
    options = [f"{key} was {a}, and is now {b}" for key, a, b in _changed(old, new, "options")]
    found = [*options, *_of_data(old, new)]
    for path, before, now in _changed(old, new, "injected"):
        name = path.replace("hyperparams/", "")
        found.append(
            f"the optimizer's {name} is {now} here and was {before} there, and the "
            "checkpoint's stays in force, since inject_hyperparams keeps it in the saved state"
        )
    # Another batch shape, option or version traces differently. Only an optimizer's numbers stay.
    alike = not options and old.get("traced_with") == new["traced_with"]
    for name, before, now in _changed(old, new, "parts"):
        is_optimizer = name.startswith("optimizer")
        what = f"the {name}" + ", or its learning rate," * is_optimizer
        what += ", or its weight," * name.startswith("loss")
        gone, come = _numbers_only_in(before, now), _numbers_only_in(now, before)
        if (gone or come) and (alike or (is_optimizer and gone and come)):
            numbers = f"{gone or 'none'} then, {come or 'none'} now"
            found.append(f"{what} has other numbers in it ({numbers})")
        elif alike:
            found.append(f"{what} computes something else")
    return [printable(shortened(clause, 300)) for clause in found]


def _of_data(old: Setup, new: Setup) -> Iterator[str]:
    if parts := [key for key, _, _ in _changed(old, new, "training")]:
        yield f"it was trained on other data, which differs in {' and '.join(parts)}"
    if parts := [key for key, _, _ in _changed(old, new, "validation")]:
        yield f"its validation data differs in {' and '.join(parts)}"
    elif (old.get("validation") is None) != (new["validation"] is None):
        yield "only one of the two has validation data"


def _changed(old: Setup, new: Setup, group: str) -> list[tuple[str, Any, Any]]:
    before, now = old.get(group) or {}, new[group] or {}
    return [(key, before[key], now[key]) for key in now if before.get(key, now[key]) != now[key]]


def _numbers_only_in(part: dict[str, Any], other: dict[str, Any]) -> str:
    """A few of the numbers that one part has and the other lacks."""
    return ", ".join(sorted({*part["numbers"]} - {*other["numbers"]})[:4])
