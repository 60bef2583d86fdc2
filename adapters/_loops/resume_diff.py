"""How a run is set up, so that a `fit` can tell whether a folder holds its own checkpoints."""

import contextlib
import functools
import glob
import json
import zlib
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from adapters._core.batch import Batch
from adapters._core.compat import cached_property
from adapters._core.devices import platform
from adapters._core.paths import by_path
from adapters._core.trees import shapes_of
from adapters._jaxpr.analysis import outlines
from adapters._loops.fit_data import FitData
from adapters._runtime.config import ModelConfig, Use
from adapters._runtime.engine import Engine
from adapters._runtime.link import ITERATIONS
from adapters._runtime.programs import TrainProgram
from adapters._saving import archive, hyperparams
from adapters._saving.description import version
from adapters._saving.manifest import Entry, OrNull, Predicate, Schema
from adapters._saving.stores.base import Location
from adapters.callbacks._list import CallbackList

Setup = dict[str, Any]
"""Plain values, in the groups that docs/reference/file-format.md lists."""
Options = list[tuple[Engine, ModelConfig, Setup]]
"""Each member, with its configuration and its `_marks` at one moment."""


def _is_number(text: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        return isinstance(float(text), float)
    return False


_TRACED: dict[str, Schema] = {
    "parts": {"*": {"numbers": [Predicate("a number", _is_number)], "checksum": int}},
    "traced_with": str,
    "loss_weights?": str,
}
SCHEMA: Schema = _TRACED | {
    "options": {"*": str},
    "training": {"*": int},
    "validation": OrNull({"*": int}),
    "injected": OrNull({"*": str}),
    "start?": OrNull({"steps": [int], "loaded": str}),
    "changes?": {"members": [{"values": dict, "code": [str]}], "traced": _TRACED},
}
_PACKAGES = ("dm-haiku", "equinox", "flax", "keras", "treex")


class RunSetup:
    """How a run was set up when it began, and which options its callbacks have changed since."""

    def __init__(self, engine: Engine, data: FitData) -> None:
        self._engine, self._data = engine, data
        self._first: Options = []
        # By member, the changes from before a resume that the marks do not show.
        self._earlier: list[set[str]] = [set() for _ in engine.members]
        self._lost: set[str] = set()
        self._latest: tuple[list[object], Setup] = [], {}

    @cached_property
    def at_start(self) -> Setup:
        """A resume replaces the groups that it knows better."""
        engine, data = self._engine, self._data
        options = engine.config.having(Use.COMPARED) | data.reading()
        options |= {f"the ensemble's {name}": own for name, own in engine.member_values.items()}
        options["precision"] = options["precision"] or "float32"
        counts = {path: engine.state.number(path) for path in counters(engine)}
        return self.traced() | {
            "options": {k: "a function" if callable(v) else str(v) for k, v in options.items()},
            "training": data.train.identity(),
            "validation": data.validation and data.validation.identity(),
            "injected": hyperparams.as_text(hyperparams.chosen(engine)),
            "start": {"steps": steps_in(counts), "loaded": _loaded(engine)},
        }

    def describe(self) -> None:
        """Note the setup, before a checkpoint or a callback changes anything."""
        self._first = self.options()
        self._latest = self._versions(), self.at_start

    def options(self) -> Options:
        return [(member, member.config, _marks(member)) for member in self._engine.members]

    def traced(self) -> Setup:
        """What the training step now computes, and the circumstances that change its trace."""
        engine, config, train = self._engine, self._engine.config, self._data.train
        program = engine.first_program(TrainProgram, train)
        jaxpr, batch = program.traced.jaxpr, shapes_of(jax.tree.leaves(train.sample))
        with engine.state.locked() as state:
            specs = {str(getattr(leaf.sharding, "spec", "")) for leaf in jax.tree.leaves(state)}
        versions = jax.__version__, optax.__version__, *map(version, _PACKAGES), _own_code()
        devices = platform(), jax.devices()[0].device_kind, jax.device_count(), jax.process_count()
        modes = bool(config.remat), config.on_nonfinite, jaxpr is None
        parts = {} if jaxpr is None else outlines(jaxpr)
        return {
            "parts": {name: part._asdict() for name, part in parts.items()},
            "traced_with": str((*versions, *devices, sorted(specs), *modes, batch)),
            "loss_weights": "; ".join(_loss_weights(member) for member in engine.members),
            "logs": list(program.accumulator.keys),
        }

    def to_save(self) -> Setup:
        """A checkpoint's `setup`."""
        if self._latest[0] != self._versions():
            members, changes = list(map(self._changes, range(len(self._first)))), {}
            if any(own["values"] or own["code"] for own in members):
                traced = {"parts": {}, "traced_with": ""}
                # A step that no longer traces will say so itself, and must not cost the checkpoint.
                with contextlib.suppress(Exception):
                    traced = self.traced()
                changes = {"changes": {"members": members, "traced": traced}}
            self._latest = self._versions(), self.at_start | changes
        return self._latest[1]

    def redo(self, changes: Setup, is_as_left: bool) -> list[str]:
        """Assign the saved values again. Return the changed options that nobody has assigned."""
        each = zip(self._first, changes["members"], self._earlier, strict=False)
        for (member, config, marks), own, earlier in each:
            first = config.having(Use.RESTORED)
            # A model that is as the run left it has the changes, or else the user's later ones.
            values = first if is_as_left else own["values"]
            if names := own["values"].keys() & first.keys():
                member.recompile(**{name: values[name] for name in names})
            earlier |= ({*own["code"]} & marks.keys()) - _changed_since(marks, member)
            self._lost |= set() if is_as_left else earlier
        self._latest = [], {}
        return sorted(self._lost)

    @contextlib.contextmanager
    def effects_undone(self, callbacks: CallbackList) -> Iterator[None]:
        """After this block, go back to the present options, state and states of the callbacks."""
        before, pinned = self.options(), self._engine.state.pin()
        states = callbacks.copy_state()
        yield
        for member, config, marks in before:
            if values := _values_since(config, marks, member, but=self._lost):
                member.recompile(**values)
        callbacks.set_state(states)
        # A change of options also ends the update that was being accumulated.
        if all(
            path.startswith("pending/") for path in pinned.paths.keys() ^ self._engine.state.paths
        ):
            self._engine.adopt(pinned.share())

    def _versions(self) -> list[object]:
        return [member.version for member in self._engine.members]

    def _changes(self, number: int) -> Setup:
        """A member's changed options: the `values` that JSON holds, and the names of the rest."""
        (member, _, marks), values = self._first[number], {}
        changed = self._earlier[number] | _changed_since(marks, member)
        options = member.config.having(Use.RESTORED)
        if callable(selects := options["freeze"]) and "freeze" in changed:
            options["freeze"] = [glob.escape(path) for path in _freezable(member) if selects(path)]
        for name in sorted(changed & options.keys()):
            with contextlib.suppress(TypeError):
                values[name] = _plain(options[name])
        return {"values": values, "code": sorted(changed - values.keys())}


def _marks(engine: Engine) -> Setup:
    """For each option that a callback may change, a value that then changes too.

    "trainable" is for what it does to the layers of the user's own module.
    """
    marks: Setup = {name: engine.assignments[name] for name in engine.config.having(Use.RESTORED)}
    params = {path for path in engine.state.paths if path.partition("/")[0] == "params"}
    return marks | {"trainable": params - {*engine.state.frozen}}


def _changed_since(marks: Setup, engine: Engine) -> set[str]:
    return {name for name, mark in _marks(engine).items() if mark != marks[name]}


def _values_since(config: ModelConfig, marks: Setup, engine: Engine, but: Set[str]) -> Setup:
    """The earlier values of the options that have been assigned since."""
    names = _changed_since(marks, engine) - but
    return {name: value for name, value in config.having(Use.RESTORED).items() if name in names}


def mark_as_left(engine: Engine, directory: Location, saved: Options) -> None:
    """Let a model remember that what it now has is this folder's run, which `saved` these."""
    for (member, step), (_, config, marks) in zip(member_steps(engine), saved, strict=True):
        values = _values_since(config, marks, member, but=set())
        member.unsaved = {name: (values[name], member.assignments[name]) for name in values}
        member.origin = step, str(directory)


def is_as_left(engine: Engine, directory: Location) -> bool:
    return all(member.origin == (step, str(directory)) for member, step in member_steps(engine))


@contextlib.contextmanager
def as_saved(engine: Engine, directory: Location) -> Iterator[bool]:
    """Undo what callbacks changed after the last checkpoint, since they will do it again.

    Yields whether there was any such change. An error in the block brings them back.
    """
    undone, left = False, engine.left_hyperparams
    is_own = is_as_left(engine, directory) and not hyperparams.assigned(engine)
    with contextlib.ExitStack() as stack:
        for member in engine.members if is_own else ():
            saved = member.unsaved.items()
            if values := {n: old for n, (old, count) in saved if member.assignments[n] == count}:
                stack.enter_context(member.undone_on_error())
                member.recompile(**values)
                undone = True
        if undone:
            engine.left_hyperparams = hyperparams.present(engine)
        try:
            yield undone
        except BaseException:
            engine.left_hyperparams = left
            raise


def _loss_weights(engine: Engine) -> str:
    return json.dumps(engine.step_config.objective.factors or None, sort_keys=True)


def _freezable(engine: Engine) -> list[str]:
    """The paths that a `freeze` predicate is asked about."""
    state = engine.abstract_state(Batch(None))
    return [*by_path(state.params), *map(engine.steps.adapter.layer_path, by_path(state.states))]


def _plain(value: Any) -> Any:
    """A value as JSON holds it. Raises a TypeError for any other."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        return _plain(value.tolist())
    if type(value) in (set, frozenset):
        return sorted(map(_plain, value))
    if type(value) in (list, tuple):
        return list(map(_plain, value))
    if type(value) is dict and all(type(key) is str for key in value):
        return {key: _plain(item) for key, item in value.items()}
    raise TypeError(type(value))


def counters(engine: Engine) -> list[str]:
    """Where the state counts steps. A Keras model that is wrapped anew brings its optimizer's."""
    if engine.link and ITERATIONS in engine.state.paths:
        return ["step", ITERATIONS]
    return ["rest/step" if engine.member_labels else "step"]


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
    if (before := old.get("loss_weights", new["loss_weights"])) != new["loss_weights"]:
        yield f"loss_weights was {before}, and is now {new['loss_weights']}"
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
            with member.state.locked() as state:
                arrays = {p: a for p, a in by_path(state.params, "params").items() if p in paths}
                entries |= {f"{number}/{p}": archive.describe(p, a) for p, a in arrays.items()}
    return archive.digest(entries) if entries else ""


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
