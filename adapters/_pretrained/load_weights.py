"""`load_weights`: params, states and their average by path, before or after building."""

import math
import os
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.batch import Batch
from adapters._core.contract import copies
from adapters._core.devices import is_first_process
from adapters._core.errors import quoted, shortened
from adapters._core.paths import replace_by_path
from adapters._core.trees import Array, PyTree, is_abstract, is_float, is_key, seed_key
from adapters._pretrained.detect import Weights, open_weights
from adapters._pretrained.matching import LoadReport, Match, Matcher, Rename, Renaming
from adapters._pretrained.readers import Aliased, Described, OwnSave, Reader, Shardings, SplitReader
from adapters._runtime.engine import Engine
from adapters._runtime.weights import assign, read_all, to_module
from adapters._saving import (
    atomic,
    file_kinds,
    input_shapes,
    manifest,
    model_state,
    safetensors_io,
    suffixes,
)
from adapters._saving.archive import Saved
from adapters._saving.atomic import PathLike
from adapters._saving.model_state import (
    named,
    require_same_preprocess,
    require_same_scales,
    stored_as,
)
from adapters._sharding.placement import shapes_in_place
from adapters._step.forward import require_values, unfilled
from adapters._step.state import TrainState
from adapters._wrappers.lora.adapter import is_factor

_LEAST_PORTION = 2**22


class ReadOrder:
    """The arrays that `shardings` names, to be taken in the order of `names`.

    An array that is being converted takes its room twice. So those that are larger than a portion,
    which is a tenth of the whole, go first, while little else is held. The rest keep their order,
    on which a `rename` may count.
    """

    def __init__(self, reader: Reader, shardings: Shardings) -> None:
        self._reader, self._shardings = reader, shardings
        shapes = {name: reader.shapes[name] for name in shardings}
        self._sizes = {name: math.prod(s.shape) * s.dtype.itemsize for name, s in shapes.items()}
        self._portion = max(_LEAST_PORTION, sum(self._sizes.values()) // 10)
        self.names = sorted(shapes, key=lambda name: -max(self._sizes[name], self._portion))
        self._arrays = self._read()

    def take(self) -> Array:
        """The next array, of which the stream keeps no hold."""
        return next(self._arrays)

    def _read(self) -> Iterator[Array]:
        if not isinstance(self._reader, SplitReader):
            yield from map(self._reader.read, self.names)
            return
        for names in self._portions():
            arrays = self._reader.read_onto({name: self._shardings[name] for name in names})
            yield from map(arrays.pop, names)

    def _portions(self) -> list[list[str]]:
        portions: list[list[str]] = []
        room = -1
        for name in self.names:
            if self._sizes[name] > room:
                portions.append([])
                room = self._portion
            portions[-1].append(name)
            room -= self._sizes[name]
        return portions


_NAMELESS = np.dtype("V2")  # NumPy forgets the name of bfloat16 when it saves.


def check(label: str, held: Described, name: str, target: jax.ShapeDtypeStruct) -> None:
    """Raise unless the entry called `label` has numbers in the shape of the target `name`."""
    if not (is_key(held) or held.dtype == _NAMELESS or manifest.is_numeric(held.dtype)):
        raise _unfit_dtype(label, held.dtype, f"which cannot be read as the model's {target.dtype}")
    shape = tuple(target.shape)
    if is_key(target) and not is_key(held):
        shape = jax.eval_shape(jax.random.key_data, target).shape
    if held.shape != shape:
        fix = "(name, array.T)" if held.shape[::-1] == shape else "a reshaped array, or None"
        raise ValueError(
            f"{label} has shape {held.shape}, but the model's {name!r} needs {shape}. "
            f"Pass rename=f, where f(name, array) returns {fix} for it."
        )


def as_numbers(array: Array) -> Array:
    """The array, as bfloat16 if NumPy saved it without the name of its dtype."""
    return array.view(jnp.bfloat16) if array.dtype == _NAMELESS else array


def casts_on_devices(held: Described, target: jax.ShapeDtypeStruct) -> bool:
    """Whether an array may go to the devices first. Other casts need NumPy's exactness."""
    return held.dtype == target.dtype or (
        is_float(held) and is_float(target) and safetensors_io.fits_jax(held.dtype)
    )


def fitted(label: str, array: Array, target: jax.ShapeDtypeStruct, *, lent: bool = False) -> Array:
    """The array, cast and placed. It may keep its buffer, unless that is only `lent` to us."""
    array = as_numbers(array)
    if array.dtype != target.dtype:
        array = _cast(label, array, target.dtype)
    elif lent and isinstance(array, np.ndarray):
        array = safetensors_io.copied(array)
    if not (is_key(array) or safetensors_io.fits_jax(array.dtype)):
        return array
    # Until a transfer ends it holds the host's copy, and those would pile up.
    return _placed(array, target.sharding).block_until_ready()


def _cast(label: str, array: Array, dtype: Any) -> Array:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        if array.dtype == np.uint32:
            impl = jax.random.key_impl(jnp.zeros((), dtype))
            return jax.random.wrap_key_data(jnp.array(array), impl=impl)
    elif not is_key(array):
        with warnings.catch_warnings(action="ignore"):  # Losses are checked for here.
            on_host = isinstance(array, np.ndarray)
            cast = (
                safetensors_io.copied(np.asarray(array), dtype) if on_host else array.astype(dtype)
            )
            if _is_faithful(array, cast):
                return cast
    raise _unfit_dtype(label, array.dtype, f"and the model's {dtype} cannot hold its values")


def _is_faithful(array: Array, cast: Array) -> bool:
    """Floats may be rounded, but must not overflow. Other values must not change at all."""
    kinds = (jnp.floating, jnp.complexfloating)
    if any(jnp.issubdtype(array.dtype, k) and jnp.issubdtype(cast.dtype, k) for k in kinds):
        xp = jnp if isinstance(array, jax.Array) else np
        return bool(xp.isfinite(cast).all() or (xp.isfinite(cast) == xp.isfinite(array)).all())
    before, after = np.asarray(array), np.asarray(cast)
    return bool(((after == before) & (after.astype(before.dtype) == before)).all())


def _placed(array: Array, sharding: jax.sharding.Sharding | None) -> jax.Array:
    """The array on these devices or on the default one, with no copy if it is there already."""
    if isinstance(array, jax.Array):
        if sharding is None and array.devices() == jax.device_put(np.False_).devices():
            return array
        if sharding and (sharding.is_fully_addressable or not array.is_fully_addressable):
            return jax.device_put(array, sharding)
        if is_key(array):
            words = _placed(jax.random.key_data(array), sharding)
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(array))
    return safetensors_io.handed_over(np.asarray(array), sharding)


def _unfit_dtype(label: str, held: Any, trouble: str) -> ValueError:
    return ValueError(
        f"{label} has dtype {shortened(safetensors_io.dtype_name(held))}, {trouble}. "
        "Pass rename=f, where f(name, array) returns (name, the converted array) for it."
    )


Targets: TypeAlias = Mapping[str, jax.ShapeDtypeStruct]


def import_weights(
    source: Weights | Saved | Reader,
    targets: Targets,
    strict: bool = True,
    rename: Rename = None,
    *,
    tied: Collection[Sequence[str]] = (),
    optional: Collection[str] = (),
    averaged: bool = False,
) -> tuple[dict[str, Array], LoadReport]:
    """Return the source's arrays with the names, dtypes and shardings of `targets`, and a report.

    An array is read only once all are known to fit, unless `rename` asks to see them.

    Args:
        source: As for `Model.load_weights`, or what `open_weights` made of it.
        targets: Shapes named "params/<path>", "states/<path>" or "ema_params/<path>".
        strict: As for `Model.load_weights`.
        rename: As for `Model.load_weights`.
        tied: Groups of paths, without a prefix, that are one weight. Any one name of a group
            fills all its targets, and a name that is no target's is an alias.
        optional: Targets that do not count as missing.
        averaged: Whether a save's average of its params, if it has one, takes their place.
    """
    opened = open_weights(source)
    reader = OwnSave(opened, averaged) if isinstance(opened, Saved) else opened
    matcher = Matcher(reader.label, targets, tied, exact=isinstance(opened, Saved))
    renaming, loader = Renaming(rename, reader.shapes), _Loader(reader, targets)

    if renaming.takes_arrays:
        matches, arrays = loader.converted(renaming, matcher)
    else:
        renamed = ((old, renaming.name(old)) for old in reader.shapes)
        matches = [matcher.match(old, new) for old, new in renamed if new is not None]
    report = matcher.report(
        matches, optional, reader.aliases if isinstance(reader, Aliased) else {}
    )
    if strict:
        matcher.require_fit(report)
    if not renaming.takes_arrays:
        arrays = loader.as_stored(matches)
    shared = matcher.share(arrays)
    return {name: loader.fitted(name, *shared[name]) for name in targets if name in shared}, report


class _Loader:
    """Takes arrays from a reader to their targets' devices, with few on the host at a time."""

    def __init__(self, reader: Reader, targets: Targets) -> None:
        self._reader, self._targets = reader, targets

    def as_stored(self, matches: list[Match]) -> list[tuple[Match, Array]]:
        """Check that each entry with a target fits it, and only then read those entries."""
        wanted = {match.origin: (match.target, match) for match in matches if match.target}
        shardings = {}
        for origin, (name, match) in wanted.items():
            held, target = self._reader.shapes[origin], self._targets[name]
            check(self._label(match), held, name, target)
            shardings[origin] = target.sharding if casts_on_devices(held, target) else None
        stream = ReadOrder(self._reader, shardings)
        ordered = (wanted[origin] for origin in stream.names)
        return [(match, self.fitted(name, match, stream.take())) for name, match in ordered]

    def converted(
        self, renaming: Renaming, matcher: Matcher
    ) -> tuple[list[Match], list[tuple[Match, Array]]]:
        """Pass each entry through `rename`. Return all matches, and the arrays with a target."""
        stream = ReadOrder(self._reader, dict.fromkeys(self._reader.shapes))

        def convert(origin: str) -> list[tuple[Match, Array | None]]:
            stored = as_numbers(stream.take())
            # `rename` may keep any array that it did not just hand back, and change it later.
            parts = [
                (matcher.match(origin, new), array, array is not stored)
                for new, array in renaming.arrays(origin, stored)
            ]
            del stored  # If `rename` made a copy, ours would be the third.
            return [
                (m, self.fitted(m.target, m, array, lent=lent) if m.target else None)
                for m, array, lent in parts
            ]

        by_origin = {origin: convert(origin) for origin in stream.names}
        found = [part for origin in self._reader.shapes for part in by_origin[origin]]
        return [m for m, _ in found], [(m, array) for m, array in found if array is not None]

    def fitted(self, name: str, match: Match, array: Array, *, lent: bool = False) -> Array:
        """The array of an entry, as the target `name` needs it."""
        label, target = self._label(match), self._targets[name]
        check(label, array, name, target)
        return fitted(label, array, target, lent=lent)

    def _label(self, match: Match) -> str:
        return f"{quoted(match.origin)} in {self._reader.label}"


_FIELDS = ("params", "states", "ema_params")


class _Build(NamedTuple):
    """How to build a model for a save: its first state, and the batch that this is for."""

    start: model_state.Start
    sample: Batch | None


def load_weights(engine: Engine, source: Weights, strict: bool, rename: Rename) -> LoadReport:
    file = open_weights(source)
    own = file if isinstance(file, Saved) else None
    # To take only some weights, or to bring a preprocess of one's own, is to start a new model.
    if own and strict and rename is None and engine.options["preprocess"] is None:
        require_same_preprocess(engine, own)
    weights, build = _weights_to_fill(engine, own)
    wanted = named(shapes_in_place(_as_state(weights), engine.placement))
    sources = stored_as(wanted, own, engine.start.adapter)
    names = {source: name for name, source in sources.items() if source is not None}
    optional = set() if own and "lora" in own.meta else {n for n in names if is_factor(n, names)}
    there = {}
    if own:
        require_same_scales(own, weights["params"])
        there = _already_there(engine, own, weights, build, names)
    found, report = import_weights(
        file,
        {source: wanted[name] for source, name in names.items()},
        strict=strict,
        rename=rename,
        tied=_tied(engine, weights["params"], own.omitted if own else ()),
        optional=optional | there.keys(),
        averaged=bool(own and own.meta.get("use_ema")) and weights["ema_params"] is None,
    )
    # Drawn again by another program, the frozen weights might differ in their last bits.
    found = {names[at]: a for at, a in ((there if build else {}) | found).items() if at in names}
    step = engine.state.number("step") if engine.built else 0
    loaded = engine.loaded(step).union(found)
    _fill(engine, weights, build, found)
    engine.origin = step, loaded
    if own and not report.missing:
        engine.keep_columns(own.meta.get("columns", engine.columns))
    return report


def _weights_to_fill(engine: Engine, own: Saved | None) -> tuple[dict[str, PyTree], _Build | None]:
    """The weights or their shapes, and a way to build the model first, if there is need."""
    if engine.built:
        return read_all(engine), None
    adapter = engine.start.adapter
    has_weights = adapter.initial_weights() is not None
    if own is None and not has_weights and unfilled(adapter):  # It cannot be built without them.
        return dict(zip(_FIELDS, (*adapter._info().known_weights(), None), strict=True)), None
    # The average, LoRA's factors and the weights of some modules exist only once it is built.
    if own is None or (has_weights and engine.recipe.ema is None and "lora" not in own.meta):
        return read_all(engine), None
    try:
        sample = model_state.saved_sample(own)
        with input_shapes.trying_inputs(own.path):
            state = engine.abstract_state(sample)
        return _weights(state), _Build(model_state.from_inputs(engine, sample), sample)
    except input_shapes.UnknownInputs:
        if has_weights and "lora" not in own.meta:
            return read_all(engine), None
        is_described = own.meta["inputs"] == input_shapes.UNKNOWN and own.meta.get("weights")
        if not (has_weights or is_described):
            raise
    start = model_state.without_inputs(engine, own)
    return _weights(jax.eval_shape(start, seed_key(engine.seed))), _Build(start, None)


def _already_there(
    engine: Engine,
    own: Saved,
    weights: dict[str, PyTree],
    build: _Build | None,
    names: Mapping[str, str],
) -> dict[str, jax.Array]:
    """The frozen weights that a save leaves out, once the model is known to have them."""
    if own.omitted.keys() <= own.shapes.keys():
        return {}
    state = engine.compute(build.start, seed_key(engine.seed)) if build else _as_state(weights)
    arrays = {name: array for name, array in named(state).items() if not is_abstract(array)}
    frozen = {s: arrays[n] for s, n in names.items() if n in arrays and s in own.omitted}
    # A state holds a weight that was given in 64 bits, or as a Python number, as JAX makes it.
    return own.omitted_among(jax.tree.map(jnp.asarray, frozen))


def _tied(engine: Engine, params: PyTree, frozen: Collection[str]) -> list[list[str]]:
    """The groups of names for one weight. A copy that the save had frozen is no longer tied."""
    origins = engine.start.adapter._info().origins(params)
    return copies({p: origin for p, origin in origins.items() if f"params/{p}" not in frozen})[0]


def _fill(
    engine: Engine, weights: dict[str, PyTree], build: _Build | None, found: dict[str, Array]
) -> None:
    # Where the file has a weight but not its average, the average restarts from the weight.
    found = {f"ema_{name}": a for name, a in found.items() if name.startswith("params")} | found
    if build is not None:  # Built only now, when the file's arrays have borne out its shapes.
        require_values(engine.start.adapter, {name.partition("/")[2] for name in found})
        # Weights that are replaced at once are never drawn.
        state = engine.compute(
            lambda key: replace_by_path(build.start(key), found), seed_key(engine.seed)
        )
        engine.adopt(state, build.sample)
        weights = read_all(engine)
    assign(engine, **{name: replace_by_path(tree, found, name) for name, tree in weights.items()})


def _as_state(weights: dict[str, PyTree]) -> TrainState:
    others: dict[str, Any] = dict.fromkeys(("opt_state", "step", "rng"))
    return TrainState(**weights, **others)


def _weights(state: TrainState) -> dict[str, PyTree]:
    return {field: getattr(state, field) for field in _FIELDS}


def suffix_of(path: object) -> str:
    name = os.fsdecode(path).lower() if isinstance(path, str | os.PathLike) else ""
    return next((suffix for suffix in suffixes.KERAS_SUFFIXES if name.endswith(suffix)), "")


def can_save_keras_file(engine: Engine, path: PathLike) -> bool:
    """Whether the name asks for a file of Keras's, and this model can give one."""
    return bool(suffix_of(path) and engine.start.adapter._info().files)


def save_keras_file(engine: Engine, path: PathLike) -> None:
    """Let Keras write the file. An older one survives a crash, as under `Model.save`."""
    own, target = engine.start.adapter._info().files, atomic.resolve(path)
    module = engine.link.module(engine) if engine.link else to_module(engine)
    if own and is_first_process():
        suffixes.check_keras(path, suffix := suffix_of(path))
        with atomic.explained(target), atomic.staged(target) as new:
            own.write(module, written := new.with_name(f"new{suffix}"))
            atomic.commit(written, target)


def is_keras_file(engine: Engine, path: Any) -> bool:
    """Whether this is a file of Keras's for a Keras model. Ours may have such a name too."""
    if not can_save_keras_file(engine, path):
        return False
    return (file := atomic.resolve(path)).is_file() and not file_kinds.opens_like_safetensors(file)


def load_keras_file(engine: Engine, path: Any, strict: bool, rename: Rename) -> LoadReport:
    """Take the file's weights, by way of a copy, so that an error changes nothing."""
    own, file = engine.start.adapter._info().files, atomic.resolve(path)
    assert own is not None
    params, states = own.read(to_module(engine), file)
    report = load_weights(engine, {"params": params, "states": states}, strict, rename)
    if engine.link and rename is None:  # Its optimizer takes the file's state, as in Keras.
        own.read(engine.link.module(engine), file)
        engine.link.read(engine)
    return report
