"""Other libraries' loaders: their epochs and workers, and refusing those that yield single rows."""

import base64
import copy
import functools
import gc
import itertools
import json
import random
import sys
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypedDict

import jax
import numpy as np

from adapters._core.batch import Batch, count_rows, is_regular
from adapters._core.registry import loaded_type
from adapters._core.trees import is_array
from adapters._data import hugging_face
from adapters._data.convert import from_tensor, narrow
from adapters._data.source import CHECKED_BYTES, DataSpec, Position

_PARTS = ("sampler", "batch_sampler", "dataset")
RESET_MIDWAY = (
    "A DataLoader with persistent_workers=True has one iterator, which a second reader resets "
    "midway through a pass. Pass the DataLoader itself, and not an iterator or a generator over "
    "it. Or make a second DataLoader for the other reader."
)

# The epoch that we last set on each loader, by `id`. Any other number in it is the user's.
_told: dict[int, int] = {}
# Who reads the persistent workers of each loader, by its `id`.
_readers = weakref.WeakValueDictionary[int, Any]()


class Epochs:
    """Numbers a loader's passes from `first`, or from where the user has set it."""

    def __init__(self, loader: Any, first: int) -> None:
        chosen = (part.epoch for part in _listeners(loader) if _is_set_by_user(part))
        self.first = next(chosen, first)

    def announce(self, loader: Any, passes: int) -> None:
        """Call `set_epoch` on whatever shuffles by it, unless a callback has just done so."""
        number = self.first + passes
        for part in _listeners(loader):
            if not _is_set_by_user(part) or part.epoch == number:
                part.set_epoch(number)
                _told[id(part)] = number


def _listeners(loader: Any, depth: int = 3) -> list[Any]:
    """The loader, or else its samplers and data set, as far as they have `set_epoch`."""
    if callable(getattr(loader, "set_epoch", None)):
        return [loader]
    parts = (getattr(loader, name, None) for name in _PARTS if depth)
    found = (one for part in parts if part is not None for one in _listeners(part, depth - 1))
    return list({id(one): one for one in found}.values())


def _is_set_by_user(part: Any) -> bool:
    epoch = getattr(part, "epoch", 0)
    return type(epoch) is int and epoch not in (0, _told.get(id(part)))


def own_workers(loader: Any, reader: Any) -> Any:
    """The loader, or a copy with workers of its own if another `reader` has its persistent ones.

    Such a loader has one iterator, which each `iter` resets and returns.
    """
    if not getattr(loader, "persistent_workers", False):
        return loader
    if _readers.setdefault(id(loader), reader) is not reader:
        loader = copy.copy(loader)
        loader._iterator = None  # noqa: SLF001
    return loader


def persistent_iterator(iterator: Any, depth: int = 3) -> Any:
    """The iterator of persistent workers that this one is, or that it loops over. Else None."""
    if _is(iterator, "torch.utils.data.dataloader._BaseDataLoaderIter"):
        return iterator if vars(iterator).get("_persistent_workers") else None
    is_wrapper = isinstance(iterator, Iterator) or (type(iterator) is tuple and len(iterator) < 9)
    if not (depth and is_wrapper and "torch" in sys.modules):
        return None
    found = (persistent_iterator(part, depth - 1) for part in gc.get_referents(iterator))
    return next((one for one in found if one is not None), None)


def current_pass(persistent: Any) -> object:
    """An object that is replaced whenever persistent workers are reset."""
    return vars(persistent).get("_sampler_iter")


def fold(loader: Any) -> list[Any]:
    """Arrays that say which rows a PyTorch loader reads, as far as it does not compute them."""
    data: Any = getattr(loader, "dataset", None)
    found = []
    if _is(getattr(loader, "sampler", None), "torch.utils.data.SubsetRandomSampler"):
        found.append(np.sort(loader.sampler.indices).astype(np.int64))
    while _is(data, "torch.utils.data.Subset"):
        found.append(np.sort(data.indices).astype(np.int64))
        data = data.dataset
    if _is(data, "torch.utils.data.TensorDataset"):
        samples = (one[:: 1 + one.nbytes // CHECKED_BYTES] for one in data.tensors)
        found += [from_tensor(one.detach().cpu()) for one in samples]
    return found


def share_randomness(loader: Any, other: Any) -> bool:
    generator = getattr(loader, "generator", None)
    if generator is not None and generator is getattr(other, "generator", None):
        return True
    return getattr(loader, "sampler", loader) is getattr(other, "sampler", other)


def require_batches(data: Any, loader: Any, first: Batch, layout: DataSpec, is_frame: bool) -> None:
    """Raise if a stream's `first` item is a single row, or could as well be one as a batch.

    `loader` is the user's `data`, or what it returned if it is a function. A function states that
    the items are batches, which only evidence overrules.
    """
    ranks = [leaf.ndim for leaf in jax.tree.leaves(first.x)]
    is_flat = max(leaf.ndim for leaf in jax.tree.leaves(first[:2])) == 1
    is_whole = type(data) is list and len(data) == 1
    doubt = "are single rows"
    if _is(data, "torch.utils.data.TensorDataset") or _is_a_row(first):
        otherwise = ""
    elif is_frame or _batches(loader):
        return
    elif [rank + 1 for rank in ranks] == layout.input_ranks:
        otherwise = " The model was built on inputs with one more axis."
    elif {*ranks} == {1} and not is_whole and _has_features(first, layout):
        otherwise = " The module's weights take that axis for features. One feature is x[:, None]."
    elif ranks == layout.input_ranks:
        return
    elif sign := _sign_of_tokens(first):
        otherwise = f" {sign}. If they are batches all the same, call model.init(x) on one first."
    elif is_flat and is_regular(first.x) and layout.batch_size not in (None, count_rows(first)):
        otherwise = f" If they are batches, leave out batch_size={layout.batch_size}."
        otherwise += "" if callable(data) else " And pass lambda: iter(data)."
    elif callable(data) or is_whole:
        return
    elif _is_dataset_of_rows(data, first) or (is_flat and _could_be_tokens(first.x)):
        otherwise = " If they are batches, pass a function that gives them: lambda: iter(data)."
        doubt = "could be single rows"
    else:
        return
    fix = "Join each part of the rows with np.stack and pass those arrays, or yield batches."
    if _is(loader, "torch.utils.data.Dataset"):
        fix = "Pass torch.utils.data.DataLoader(data, batch_size=32, shuffle=True)."
    elif isinstance(loader, hugging_face.Batches):
        fix = "Pass the data set itself, with batch_size=32."
    elif hasattr(loader, "batch"):
        fix = "Pass data.batch(32)."
    shapes = tuple(jax.tree.map(np.shape, part) for part in first[:2] if part is not None)
    raise ValueError(
        f"The items of {layout.origin.title or 'x'}, a {type(data).__name__}, have the shapes "
        f"{shapes} and {doubt}, but a stream must give batches. {fix}{otherwise}"
    )


def _is(value: Any, kind: str) -> bool:
    return isinstance(value, loaded_type(kind) or ())


def _is_grain(data: Any) -> bool:
    return _is(data, "grain.MapDataset") or _is(data, "grain.IterDataset")


def _batches(loader: Any) -> bool:
    """Whether the loader itself says that it makes batches."""
    if isinstance(loader, hugging_face.Batches):
        return loader.size is not None
    if _is(loader, "torch.utils.data.DataLoader"):
        return loader.batch_sampler is not None or hasattr(loader.sampler, "batch_size")
    if _is(loader, "grain.DataLoader"):
        return any("Batch" in type(op).__name__ for op in vars(loader).get("_operations", ()))
    if _is_grain(loader):
        return "Batch" in type(loader).__name__ or any(map(_batches, loader.parents))
    return _is(loader, "keras.utils.PyDataset")


def _has_features(first: Batch, layout: DataSpec) -> bool:
    return is_regular(first.x) and layout.reads_features(narrow(Batch(first.x, first.y)))


def _is_dataset_of_rows(data: Any, first: Batch) -> bool:
    """Whether this is a kind of data that gives rows as a rule, or dicts of single numbers."""
    if isinstance(first.x, Mapping) and not any(leaf.ndim for leaf in jax.tree.leaves(first.x)):
        return True
    return (_is(data, "torch.utils.data.Dataset") or _is_grain(data)) and is_regular(first.x)


def _sign_of_tokens(first: Batch) -> str:
    """What shows that an item is one text, if anything does."""
    if isinstance(first.x, Mapping) and np.ndim(first.x.get("input_ids", 0)) == 1:
        return "A 1-D input_ids is one text"
    y = np.asarray(first.y if is_array(first.y) else ())
    if y.ndim == 1 and y.dtype.kind in "iu" and len(y) > 4 and (y[:-1] != y[0]).any():
        inputs = (x for x in jax.tree.leaves(first.x) if x.shape == y.shape)
        if any(np.array_equal(np.asarray(x)[1:], y[:-1]) for x in inputs):
            return "Labels that are the inputs shifted by one belong to one text"
    return ""


def _could_be_tokens(x: Any) -> bool:
    """Whether flat inputs are integers, but for masks, and not a graph's nodes and edges."""
    arrays = [np.asarray(leaf) for leaf in jax.tree.leaves(x) if leaf.ndim]
    ids = [a for a in arrays if a.dtype.kind in "iu" and len(a) > 1]
    if not ids or any(a.dtype.kind not in "iu" and not np.isin(a, (0, 1)).all() for a in arrays):
        return False
    if not (is_regular(arrays) or isinstance(x, Mapping) or type(x) in (tuple, list)):
        return False
    # Senders and receivers have one length, and are places in an array of another.
    return not any(
        len(a) == len(b) != len(nodes) > np.max([a, b], initial=0)
        for a, b in itertools.combinations(ids, 2)
        for nodes in arrays
    )


def _is_a_row(batch: Batch) -> bool:
    """Whether only a single row has such shapes. A graph, with its uneven arrays, is a batch."""
    inputs, y = jax.tree.leaves(batch.x), batch.y
    if all(leaf.ndim == 0 for leaf in inputs):
        return is_array(y)
    if not (is_array(y) and y.ndim <= 1 and (len(inputs) == 1 or is_regular(inputs))):
        return False
    if y.ndim == 0:
        return True
    is_one_hot = y.dtype.kind == "f" and np.count_nonzero(y) == 1 == y.sum()
    fits = any(len(y) in leaf.shape[:2] for leaf in inputs)
    return not fits and len(inputs) == 1 and (inputs[0].ndim == 1 or len(y) == 1 or is_one_hot)


_SAMPLED_VALUES = 2**14
_SMALL_STATE = 2**16
_PATIENCE = 20  # Reading a larger state gets at most one part in so many of the time.


class Snapshot(TypedDict):
    """A loader's state before one batch, and that batch's checksum. The keys are saved."""

    passes: int
    offset: int
    state: str
    checksum: int


class LoaderState:
    """Reads and loads the state of a loader. Make it just before the loader's first pass."""

    def __init__(self, loader: Any) -> None:
        self.loader, self._due = loader, 0.0
        # torchdata's state leaves out a number that each pass draws from a user's generator.
        generator = getattr(loader, "generator", None)
        self._generator = generator if hasattr(generator, "set_state") else None
        self._first_attributes = dict(_attributes(loader))
        self._restore_first_randomness = self.randomness()

    @classmethod
    def of(cls, loader: Any) -> "LoaderState | None":
        is_stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        parts = loader, getattr(loader, "dataset", None)
        is_whole = is_stateful and not any(map(hugging_face.drops_examples, parts))
        return cls(loader) if is_whole else None

    def read(self, iterator: Any) -> str | None:
        """The state, unless it is too soon, or it holds objects that only pickle could save."""
        if (began := time.monotonic()) < self._due:
            return None
        # A torchdata loader answers for its newest iterator, which may be that of a validation.
        owner = iterator if hasattr(iterator, "state_dict") else self.loader
        try:
            state = [owner.state_dict(), self._generator and self._generator.get_state()]
            text = json.dumps(_encoded(state))
        except Exception:  # A loader need not have a state at all times. Then it is replayed.
            return None
        if len(text) > _SMALL_STATE:
            self._due = began + _PATIENCE * (time.monotonic() - began)
        return text

    def load(self, text: str, begin: Callable[[], None]) -> None:
        """Load a state, and `begin` the pass that it is for."""
        state, of_generator = _decoded(json.loads(text))
        self.loader.load_state_dict(state)
        begin()
        if self._generator is not None:
            self._generator.set_state(of_generator)

    def rewind(self, first: str, begin: Callable[[], None]) -> None:
        """Go back to the `first` state, and to what such a state may leave out."""
        _attributes(self.loader).update(self._first_attributes)
        self._restore_first_randomness()
        self.load(first, begin)

    def randomness(self) -> Callable[[], None]:
        """A function that puts the global random generators, and the loader's, back as they are."""
        owners = self.loader, *(getattr(self.loader, name, None) for name in ("dataset", "sampler"))
        held = [value for owner in owners for value in _attributes(owner).values()]
        torch = sys.modules.get("torch")
        kinds = np.random.RandomState, torch.Generator if torch else ()
        steps = []
        for one in (random, np.random, *([torch.default_generator] if torch else ()), *held):
            if one is random or type(one) is random.Random:
                steps.append(functools.partial(one.setstate, one.getstate()))
            elif one is np.random or isinstance(one, kinds):
                steps.append(functools.partial(one.set_state, one.get_state()))
            elif isinstance(one, np.random.Generator):
                bits = one.bit_generator
                steps.append(functools.partial(setattr, bits, "state", bits.state))

        def restore() -> None:
            for step in steps:
                step()

        return restore


def _attributes(owner: Any) -> dict[str, Any]:
    return getattr(owner, "__dict__", {})


def checksum(leaves: list[Any]) -> int:
    samples = (np.asarray(a).flat[:: 1 + a.size // _SAMPLED_VALUES].tobytes() for a in leaves)
    return zlib.crc32(b"".join(samples))


def to_save(position: Position) -> Position:
    """A position with only one of its `snapshots`: that of the last batch which has been used."""
    saved, here = dict(position), (position.get("passes"), position.get("offset"))
    earlier = [one for one in saved.pop("snapshots", ()) if (one["passes"], one["offset"]) < here]
    return saved | {"loader": earlier[-1]} if earlier else saved


def _encoded(node: Any) -> Any:
    if node is None or type(node) in (bool, int, float, str):
        return node
    if type(node) is list:
        return [*map(_encoded, node)]
    if type(node) is tuple:
        return {"tuple": [*map(_encoded, node)]}
    if isinstance(node, dict):
        return {"dict": [[_encoded(key), _encoded(value)] for key, value in node.items()]}
    if type(node) is bytes:
        return {"bytes": base64.b64encode(node).decode()}
    kind = "scalar" if isinstance(node, np.generic) else type(node).__name__
    if kind in ("scalar", "ndarray", "Tensor") and (array := np.asarray(node)).dtype.kind in "biuf":
        return {kind: [array.dtype.str, list(array.shape), _encoded(array.tobytes())]}
    raise TypeError(f"JSON cannot hold a {kind}.")


def _decoded(node: Any) -> Any:
    if not isinstance(node, dict):
        return [*map(_decoded, node)] if isinstance(node, list) else node
    [(kind, value)] = node.items()
    if kind == "bytes":
        return base64.b64decode(value)
    parts = _decoded(value)
    if kind in ("tuple", "dict"):
        return tuple(parts) if kind == "tuple" else dict(parts)
    array = np.frombuffer(parts[2], parts[0]).reshape(parts[1]).copy()
    if kind == "Tensor":
        return sys.modules["torch"].from_numpy(array)
    return array[()] if kind == "scalar" else array
