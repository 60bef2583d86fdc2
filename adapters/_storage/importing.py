"""Weights from any safetensors or .npz file, matched to a model's by path."""

import inspect
import warnings
import zipfile
import zlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.errors import listing, suggestion
from adapters._core.keys import is_key
from adapters._core.trees import Shapes, is_array, is_float
from adapters._storage import files, manifest
from adapters._storage.reading import Saved, is_zip, locate
from adapters._storage.safetensors_file import SafetensorsFile, damaged

_PARAMS, _STATES, _EMA = _GROUPS = ("params/", "states/", "ema_params/")

Rename = Mapping[str, str | None] | Callable[..., Any] | None


class LoadReport(NamedTuple):
    """What `load_weights` did, as lists of paths.

    Args:
        loaded: The model's weights that took their values from the file.
        missing: The model's weights that the file lacks, and that keep their values.
        unused: The file's entries that match nothing in the model.
    """

    loaded: list[str]
    missing: list[str]
    unused: list[str]


def import_weights(
    path: files.PathLike, targets: Mapping[str, Shapes], strict: bool = True, rename: Rename = None
) -> tuple[dict[str, Any], LoadReport]:
    """Return the file's arrays under the names and in the dtypes of `targets`, and a report.

    `targets` are named "params/<path>", "states/<path>" or "ema_params/<path>". The other
    arguments are those of `Model.load_weights`.
    """
    source = locate(path)
    saved, entries = _open(source)
    ours = saved is not None
    if saved is not None and _takes_array(rename):
        entries, saved = saved.read_to_host(entries), None

    origins: dict[str, str] = {}
    found, unused = {}, []
    for old, (new, array) in _renamed(entries, rename).items():
        name = new if ours and new == old else _match(old, new, targets)
        if name in origins:
            raise ValueError(
                f"Both {origins[name]!r} and {old!r} in '{source}' land on {name!r}. "
                "Use rename to give one another name, or None to drop it."
            )
        origins[name] = old
        if name in targets:
            found[name] = array
        elif not name.startswith(_EMA):
            unused.append(_bare(name))

    weights = [name for name in targets if not name.startswith(_EMA)]
    loaded = [_bare(name) for name in weights if name in found]
    missing = [_bare(name) for name in weights if name not in found]
    if strict and (missing or unused):
        hint = suggestion(unused[0], missing) if unused else ""
        raise ValueError(
            f"'{source}' does not fit the model. Missing from the file: {listing(missing)}. "
            f"Unused in the file: {listing(unused)}.{hint} "
            "Pass rename=... to map names, or strict=False to load what fits."
        )
    labels = {name: f"{origins[name]!r} in '{source}'" for name in found}
    for name, array in found.items():
        _check_shape(labels[name], name, array, targets[name])
    if saved is not None:
        wanted = {origins[name]: _placed_like(found[name], targets[name]) for name in found}
        arrays = saved.read_to_host(wanted)
        found = {name: arrays[origins[name]] for name in found}
    cast = {name: _cast(labels[name], found[name], targets[name].dtype) for name in found}
    return cast, LoadReport(loaded, missing, unused)


def _open(path: Path) -> tuple[Saved | None, dict[str, Any]]:
    """Our own save with the shapes of its weights, or None with a foreign file's arrays."""
    if not path.is_dir():
        if is_zip(path):
            return None, _read_npz(path)
        file = SafetensorsFile(path)
        if not manifest.has_manifest(file):
            return None, {name: file.read(name) for name in file.slots}
    saved = Saved(path)
    return saved, {name: s for name, s in saved.shapes.items() if name.startswith(_GROUPS)}


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            arrays = dict(archive)
    except (ValueError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" not in str(error):
            raise damaged(path, f"it cannot be read as an .npz file ({error})") from error
    else:
        if all(isinstance(array, np.ndarray) for array in arrays.values()):
            return arrays
    raise ValueError(
        f"'{path}' holds pickled objects or other files, which are never loaded. "
        "Save one plain array per name: np.savez(path, **{'layer/kernel': array, ...})."
    )


def _bare(name: str) -> str:
    return name.partition("/")[2] if name.startswith(_GROUPS) else name


def _takes_array(rename: Rename) -> bool:
    if not callable(rename):
        return False
    try:
        parameters = list(inspect.signature(rename).parameters.values())
    except ValueError:  # Some built-in callables publish no signature.
        return False
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return True
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return any(p.default is p.empty or p.name == "array" for p in positional[1:2])


def _renamed(entries: Mapping[str, Any], rename: Rename) -> dict[str, tuple[str, Any]]:
    """The new name and array of each entry that is kept, by its old name."""
    f: Any = rename
    if rename is None or isinstance(rename, Mapping):
        f = _lookup(rename or {}, entries)
    if not callable(f):
        raise TypeError(f"rename must be a dict of names or a function, got {rename!r}.")
    takes_array, kept = _takes_array(rename), {}
    for old, array in entries.items():
        result = f(old, array) if takes_array else f(old)
        match result:
            case None | (None, _):
                pass
            case str():
                kept[old] = result, array
            case (str() as new, value) if takes_array and is_array(value):
                kept[old] = new, value
            case (str() as new, np.generic() as value) if takes_array:
                kept[old] = new, np.asarray(value)
            case _:
                raise TypeError(
                    f"rename gave {result!r} for {old!r}. Return a name, None to drop the entry, "
                    "or, from a function of (name, array), a pair (name, array)."
                )
    return kept


def _lookup(table: Mapping[str, str | None], names: Collection[str]) -> Callable[[str], Any]:
    known = {*names, *map(_bare, names)}
    for old in table:
        if old not in known:
            raise ValueError(
                f"rename has the key {old!r}, which is not in the file.{suggestion(old, known)} "
                f"Its keys are the file's names: {listing(names)}."
            )

    def lookup(name: str) -> str | None:
        if name in table or not name.startswith(_EMA):
            return table.get(name, table.get(_bare(name), name))
        # An average goes where its weight goes.
        new = lookup(_PARAMS + _bare(name))
        return None if new is None else _EMA + _bare(new)

    return lookup


def _match(old: str, new: str, targets: Collection[str]) -> str:
    """The target that a name stands for, or the name itself if there is none."""
    if new in targets:
        return new
    if old.startswith(_EMA) and not new.startswith(_GROUPS):
        return _EMA + new
    fits = [group + new for group in (_PARAMS, _STATES) if group + new in targets]
    fits = [name for name in fits if old.startswith(name.partition("/")[0] + "/")] or fits
    if len(fits) > 1:
        raise ValueError(
            f"The name {new!r} is ambiguous: the model has both {fits[0]!r} and {fits[1]!r}. "
            f"Choose one with rename={{{old!r}: {fits[0]!r}}}."
        )
    return fits[0] if fits else new


def _check_shape(label: str, name: str, array: Any, target: jax.ShapeDtypeStruct) -> None:
    shape = tuple(target.shape)
    if is_key(target) and not is_key(array):
        shape = jax.eval_shape(jax.random.key_data, target).shape
    if array.shape != shape:
        fix = "(name, array.T)" if array.shape[::-1] == shape else "a reshaped array, or None"
        raise ValueError(
            f"{label} has shape {array.shape}, but the model's {name!r} needs {shape}. "
            f"Pass rename=f, where f(name, array) returns {fix} for it."
        )


def _placed_like(held: jax.ShapeDtypeStruct, target: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """Read straight onto the target's devices, unless the cast needs NumPy's exactness."""
    direct = held.dtype == target.dtype or (is_float(held) and is_float(target))
    sharding = getattr(target, "sharding", None) if direct else None
    return jax.ShapeDtypeStruct(held.shape, held.dtype, sharding=sharding)


def _cast(label: str, array: Any, dtype: Any) -> Any:
    if array.dtype == dtype:
        return array
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        if array.dtype == np.uint32:
            return jax.random.wrap_key_data(array, dtype=dtype)
    elif is_key(array):
        pass
    elif array.dtype == np.dtype("V2") and dtype == jnp.bfloat16:
        return array.view(dtype)  # NumPy forgets the name of bfloat16 when it saves.
    elif manifest.is_numeric(array.dtype):
        with warnings.catch_warnings(action="ignore"):  # Losses are checked for below.
            cast = array.astype(dtype)
            kinds = (jnp.floating, jnp.complexfloating)
            if any(jnp.issubdtype(array.dtype, k) and jnp.issubdtype(dtype, k) for k in kinds):
                xp = jnp if isinstance(array, jax.Array) else np
                faithful = (xp.isfinite(cast) == xp.isfinite(array)).all()
            else:
                before, after = np.asarray(array), np.asarray(cast)
                faithful = ((after == before) & (after.astype(before.dtype) == before)).all()
        if faithful:
            return cast
    raise ValueError(
        f"{label} has dtype {array.dtype}, and the model's {dtype} cannot hold its values. "
        "Pass rename=f, where f(name, array) returns (name, the converted array) for it."
    )
