"""`load_weights`: params, states and their average by path, before or after building."""

import os
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.contract import copies
from adapters._core.devices import default_device, is_first_process
from adapters._core.errors import noted, quoted, shortened
from adapters._core.paths import by_path, replace_by_path
from adapters._core.trees import Array, PyTree, is_abstract, is_float, is_key, seed_key
from adapters._pretrained import readers
from adapters._pretrained.matching import Globs, LoadReport, Match, Matcher, Rename, Renaming, bare
from adapters._pretrained.readers import FIELDS, Reader, Weights
from adapters._runtime.engine import Engine
from adapters._runtime.weights import assign, read_all, to_module
from adapters._saving import best_files, description, file_kinds, manifest, model_state, stores
from adapters._saving.archive import Saved, Wanted, locate
from adapters._saving.model_state import Template
from adapters._saving.safetensors_io import copied, fits_jax, to_devices
from adapters._sharding.placement import shapes_in_place
from adapters._step.forward import require_values, unfilled
from adapters._step.state import TrainState

_NAMELESS = np.dtype("V2")  # NumPy forgets the name of bfloat16 when it saves.
_NO_SKIP = (
    "Keras reads its own files, and skips nothing. Load this one into a model that fits it, and "
    "save that as .safetensors."
)


def describe(path: stores.PathLike) -> dict[str, Any]:
    """Return what a save says about itself. It needs no model, and reads no weights.

    Args:
        path: What `Model.save` wrote, or a `checkpoint_dir` for its newest checkpoint.

    Returns:
        A dict with the "step", the "metadata" that `save` was given, the "options" of the `Model`,
        the "versions" of the packages and of the format, the "columns" of data frames in order,
        and whether it "has_optimizer" state and is "trainable_only".
    """
    file_kinds.refuse(file := locate(readers.find_weights(path)))
    return description.read(Saved(file, manifest.MODEL_META))


def load_weights(
    engine: Engine, source: Weights, strict: bool, rename: Rename, skip: Globs
) -> LoadReport:
    path = readers.find_weights(source) if isinstance(source, str | os.PathLike) else None
    reader = readers.open_path(path) if path else readers.from_tree(source)
    saved, adapter = reader if isinstance(reader, Saved) else None, engine.start.adapter
    meta, omitted = (saved.meta, saved.omitted) if saved else ({}, {})
    # To take only some weights, or to bring a preprocess of one's own, is to start a new model.
    if saved and strict and rename is None and not skip and engine.preprocess is None:
        model_state.require_same_preprocess(engine, saved)
    weights, template = _weights_to_fill(engine, saved)
    wanted = by_path(shapes_in_place(weights, engine.placement))
    names = model_state.saved_names(wanted, saved, adapter)
    targets, frozen = {stored: wanted[name] for name, stored in names.items()}, {}
    if isinstance(reader, Saved):
        model_state.require_same_lora(reader, adapter, weights.params, both_or_neither=False)
        if omitted.keys() - reader.shapes.keys():
            state = engine.compute(template.init, seed_key(engine.seed)) if template else weights
            frozen = _omitted_weights(reader, state, names)
        averaged = meta.get("use_ema", False) and weights.ema_params is None
        reader = readers.from_save(reader, averaged)

    info = adapter._info()
    added = [] if "lora" in meta else [name for name in targets if info.is_added(name, targets)]
    # A copy that the save had frozen is no longer tied.
    origins = info.origins(weights.params)
    tied, _ = copies({p: origin for p, origin in origins.items() if f"params/{p}" not in omitted})
    optional = {*added, *frozen, *(f"states/{path}" for path in info.unsaved)}
    matcher = Matcher(reader, targets, tied, optional, skip, exact=bool(saved))
    arrays, report = _read(reader, targets, matcher, Renaming(rename, reader.shapes), strict)
    if template:  # Drawn again by another program, frozen weights might differ in their last bits.
        arrays = frozen | arrays
    _fill(engine, weights, template, {n: arrays[at] for n, at in names.items() if at in arrays})
    is_whole = not (report.missing or skip)
    if saved and is_whole:
        engine.keep_columns(meta.get("columns", engine.columns))
    if path:
        best_files.of(engine).loaded(str(path), is_whole)
    return report


def _weights_to_fill(engine: Engine, saved: Saved | None) -> tuple[TrainState, Template | None]:
    """The weights or their shapes, and the template to build the model from, if there is need."""
    adapter = engine.start.adapter
    has_weights = engine.built or adapter.initial_weights() is not None
    if saved and not engine.built:
        # The average, added params and the weights of some modules exist only once it is built.
        must_build = not has_weights or "lora" in saved.meta
        if must_build or engine.step_config.ema is not None:
            template = model_state.state_template(engine, saved, weights_only=True)
            if must_build or template.sample is not None:
                return _as_state(*(getattr(template.state, field) for field in FIELDS)), template
    if not has_weights and unfilled(adapter):  # It cannot be built without them.
        return _as_state(*adapter._info().known_weights()), None
    return _as_state(**read_all(engine)), None


def _as_state(params: PyTree, states: PyTree, ema_params: PyTree = None) -> TrainState:
    others: dict[str, Any] = dict.fromkeys(("opt_state", "step", "rng"))
    return TrainState(params, states, ema_params=ema_params, **others)


def _omitted_weights(saved: Saved, state: TrainState, names: dict[str, str]) -> dict[str, Any]:
    """The frozen weights that a save leaves out, once the model is known to have them."""
    arrays = {name: array for name, array in by_path(state).items() if not is_abstract(array)}
    frozen = {at: arrays[n] for n, at in names.items() if n in arrays and at in saved.omitted}
    # A state holds a weight that was given in 64 bits, or as a Python number, as JAX makes it.
    return saved.omitted_among(jax.tree.map(jnp.asarray, frozen))


def _fill(
    engine: Engine, weights: TrainState, template: Template | None, found: dict[str, Array]
) -> None:
    step = engine.state.number("step") if engine.built else 0
    loaded = engine.loaded(step).union(found)
    # Where the file has a weight but not its average, the average restarts from the weight.
    found = {f"ema_{name}": a for name, a in found.items() if name.startswith("params")} | found
    if template:  # Built only now, when the file's arrays have borne out its shapes.
        require_values(engine.start.adapter, {name.partition("/")[2] for name in found})
        # Weights that are replaced at once are never drawn.
        key = seed_key(engine.seed)
        state = engine.compute(lambda key: replace_by_path(template.init(key), found), key)
        engine.adopt(state, template.sample)
        weights = _as_state(**read_all(engine))
    assign(engine, **{f: replace_by_path(getattr(weights, f), found, f) for f in FIELDS})
    engine.origin = step, loaded


def _read(
    reader: Reader, targets: Wanted, matcher: Matcher, renaming: Renaming, strict: bool
) -> tuple[dict[str, Array], LoadReport]:
    """The source's arrays with the names, dtypes and shardings of `targets`, and a report.

    Few are on the host at a time. None is read until all are known to fit, unless `rename` asks
    to see them.
    """

    def label(match: Match) -> str:
        return f"{quoted(match.origin)} in {reader.label}"

    def fit(match: Match, array: Array, is_ours: bool = True) -> Array:
        _check(label(match), array, match.target, targets[match.target])
        return _fitted(label(match), array, targets[match.target], is_ours)

    def convert(origin: str) -> list[tuple[Match, Any]]:
        stored = _named_dtype(next(stream))
        # `rename` may keep any array that it did not just hand back, and change it later.
        parts = [(name, array, array is stored) for name, array in renaming.parts(origin, stored)]
        del stored  # If `rename` made a copy, ours would be the third.
        matched = [(matcher.match(origin, name), array, is_ours) for name, array, is_ours in parts]
        return [(m, fit(m, array, is_ours) if m.target else None) for m, array, is_ours in matched]

    if renaming.takes_arrays:
        stream = reader.read(dict.fromkeys(reader.shapes))
        entries = [entry for origin in reader.shapes for entry in convert(origin)]
        report = matcher.report([match for match, _ in entries], strict)
    else:
        renamed = [(old, new) for old in reader.shapes for new, _ in renaming.parts(old)]
        matches = [matcher.match(old, new) for old, new in renamed]
        report, shardings = matcher.report(matches, strict), {}
        for match in (used := [match for match in matches if match.target]):
            held, target = reader.shapes[match.origin], targets[match.target]
            _check(label(match), held, match.target, target)
            shardings[match.origin] = target.sharding if _casts_on_devices(held, target) else None
        stream = reader.read(shardings)
        entries = [(match, fit(match, next(stream))) for match in used]
    shared = matcher.share(entry for entry in entries if entry[0].target)
    return {name: fit(m._replace(target=name), a) for name, (m, a) in shared.items()}, report


def _check(label: str, held: Any, name: str, target: jax.ShapeDtypeStruct) -> None:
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
            f"Pass rename=f, where f(name, array) returns {fix} for it. To leave the model's as it "
            f"is, as for a new head, pass skip={bare(name).rpartition('/')[0] or bare(name)!r}."
        )


def _named_dtype(array: Array) -> Array:
    return array.view(jnp.bfloat16) if array.dtype == _NAMELESS else array


def _casts_on_devices(held: Any, target: jax.ShapeDtypeStruct) -> bool:
    """Whether an array may go to the devices first. Other casts need NumPy's exactness."""
    are_floats = is_float(held) and is_float(target)
    return held.dtype == target.dtype or (are_floats and fits_jax(held.dtype))


def _fitted(label: str, array: Array, target: jax.ShapeDtypeStruct, is_ours: bool) -> Array:
    """The array, cast and placed. It may keep its buffer if it `is_ours` alone."""
    array = _named_dtype(array)
    if array.dtype != target.dtype:
        array = _cast(label, array, target.dtype)
    elif isinstance(array, np.ndarray) and not is_ours:
        array = copied(array, array.dtype)
    if not (is_key(array) or fits_jax(array.dtype)):
        return array
    # Until a transfer ends it holds the host's copy, and those would pile up.
    return _placed(array, target.sharding).block_until_ready()


def _cast(label: str, array: Array, dtype: Any) -> Array:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        if array.dtype == np.uint32:
            impl = jax.random.key_impl(jnp.zeros((), dtype))
            return jax.random.wrap_key_data(jnp.array(array), impl=impl)
    elif not is_key(array):
        with warnings.catch_warnings(action="ignore"):  # NumPy would warn of what is checked here.
            cast = copied(array, dtype) if isinstance(array, np.ndarray) else array.astype(dtype)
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
        if sharding is None and array.devices() == {default_device()}:
            return array
        if sharding and (sharding.is_fully_addressable or not array.is_fully_addressable):
            return jax.device_put(array, sharding)
        if is_key(array):
            words = _placed(jax.random.key_data(array), sharding)
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(array))
    return to_devices(np.asarray(array), sharding)


def _unfit_dtype(label: str, held: Any, trouble: str) -> ValueError:
    name = (getattr(held, "metadata", None) or {}).get("opaque", str(held))
    return ValueError(
        f"{label} has dtype {shortened(name)}, {trouble}. "
        "Pass rename=f, where f(name, array) returns (name, the converted array) for it."
    )


def suffix_of(path: object) -> str:
    name = os.fsdecode(path).lower() if isinstance(path, str | os.PathLike) else ""
    return next((suffix for suffix in file_kinds.KERAS_SUFFIXES if name.endswith(suffix)), "")


def can_save_keras_file(engine: Engine, path: stores.PathLike) -> bool:
    """Whether the name asks for a file of Keras's, and this model can give one."""
    return bool(suffix_of(path) and engine.start.adapter._info().files)


def save_keras_file(engine: Engine, path: stores.PathLike) -> None:
    """Let Keras write the file. An older one survives a crash, as under `Model.save`."""
    own, target = engine.start.adapter._info().files, stores.resolve(path)
    module = engine.link.module(engine) if engine.link else to_module(engine)
    if own and is_first_process():
        file_kinds.check_keras(path, suffix := suffix_of(path))
        with stores.written_on_disk(target, suffix) as file:
            own.write(module, file)


def is_keras_file(engine: Engine, path: Any) -> bool:
    """Whether this is a file of Keras's for a Keras model. Ours may have such a name too."""
    if not can_save_keras_file(engine, path):
        return False
    return (file := stores.resolve(path)).is_file() and not file_kinds.opens_like_safetensors(file)


def load_keras_file(
    engine: Engine, path: Any, strict: bool, rename: Rename, skip: Globs
) -> LoadReport:
    """Take the file's weights, by way of a copy, so that an error changes nothing."""
    own, source = engine.start.adapter._info().files, stores.resolve(path)
    assert own is not None
    file = stores.on_disk(source)
    with noted(_NO_SKIP, ValueError, when=bool(skip)):
        params, states = own.read(to_module(engine), file)
    report = load_weights(engine, {"params": params, "states": states}, strict, rename, skip)
    if engine.link and rename is None and not skip:
        # Its optimizer takes the file's state, as in Keras.
        own.read(engine.link.module(engine), file)
        engine.link.read(engine)
    return report
