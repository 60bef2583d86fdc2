"""`preprocess=`: a function that each batch goes through, on the device, before any step."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core import trees
from adapters._core.batch import Batch
from adapters._core.errors import refuse
from adapters._core.injection import Injector, name_of
from adapters._core.paths import by_path
from adapters._core.trees import PyTree, Shapes, is_array, named_key, shapes_of, with_zeros
from adapters._jaxpr.analysis import part
from adapters._jaxpr.compile_cache import on_host
from adapters._step.state import TrainState
from adapters._step.steps import Steps, StepsWrapper

SCOPE = "preprocess"
_LARGEST_PROBE = 2**26  # In bytes. Nothing in a file vouches for the shapes that it names.


class Preprocess:
    """The user's function, called by injection and checked."""

    def __init__(self, f: Callable[..., Batch]) -> None:
        if not callable(f) or isinstance(f, type):
            raise TypeError(f"preprocess takes a function such as f(batch, rng), got {f!r}.")
        self._f, self._label = f, f"preprocess function {name_of(f)!r}"
        self._injector = Injector(f, self._label, fill_kwargs=True)
        # By the batch's shapes: each weighted train_on_batch asks again, and each checkpoint.
        self._kept: dict[tuple[str, bool], frozenset[str]] = {}
        self._fingerprints: dict[str, list[float] | None] = {}

    def __call__(self, batch: Batch, key: jax.Array, training: bool, step: jax.Array) -> Batch:
        given = jax.tree.map(jnp.asarray, batch)  # New containers, in case it writes into them.
        labels, weights = jax.tree.leaves(given.y), given.sample_weight
        offer = {"batch": given, "rng": named_key(key, SCOPE), "training": training, "step": step}
        args, kwargs = self._injector.bind((), {}, offer)
        try:
            with part(SCOPE):
                result = self._f(*args, **kwargs)
        except (TypeError, AttributeError, ValueError, LookupError) as error:
            error.add_note(
                f"The {self._label} was given {jax.tree.map(jnp.shape, batch)}, as shapes. "
                "It also runs in predict, where batch.y is None."
            )
            raise
        result = self._checked(result)
        if result.sample_weight is None and labels and are_same(labels, result.y):
            return result._replace(sample_weight=weights)  # Each row is still where it was.
        return result

    def sample(self, batch: Batch, training: bool = False) -> Batch:
        """One possible result, for what needs shapes or typical values."""
        return self(batch, jax.random.key(0), training, jnp.int32(0))

    def keeps(self, batch: Batch, training: bool) -> frozenset[str]:
        """The fields of such a batch that it passes on as they are."""

        def kept(batch: Batch) -> dict[str, None]:
            parts = zip(Batch._fields, batch, self.sample(batch, training), strict=True)
            return {field: None for field, before, after in parts if are_same(before, after)}

        if (key := (str(batch := shapes_of(batch)), training)) not in self._kept:
            try:
                self._kept[key] = frozenset(jax.eval_shape(kept, batch))
            except jax.errors.JAXTypeError:  # It works only when run eagerly.
                self._kept[key] = frozenset()
        return self._kept[key]

    def fingerprint(self, batch: Batch | None) -> list[float] | None:
        """Some numbers that it makes, in inference, of fixed inputs in this batch's shapes.

        They tell apart two functions that give the module different inputs. None says that it
        changes no input, as when it only augments in training, and [] that nothing is known.
        """
        if batch is None or trees.nbytes(batch) > _LARGEST_PROBE:
            return []
        if (key := str(batch := shapes_of(batch))) not in self._fingerprints:
            self._fingerprints[key] = None if batch.x is None else self._probe(batch)
        return self._fingerprints[key]

    def _probe(self, batch: Batch) -> list[float] | None:
        def made_up(leaf: Shapes) -> np.ndarray:
            values = 1 + np.arange(math.prod(leaf.shape)).reshape(leaf.shape) % 7
            return (values * 2.75 - 6 if trees.is_inexact(leaf) else values).astype(leaf.dtype)

        x = jax.tree.map(made_up, batch.x)
        try:
            given = jax.jit(lambda x: self.sample(Batch(x, *with_zeros(batch[1:]))).x)(x)
        except Exception:  # It may need labels, a mesh or an eager run. A save must not fail.
            return []
        old, new = by_path(x), by_path(jax.tree.map(on_host, given))
        if old.keys() == new.keys() and all(map(np.array_equal, old.values(), new.values())):
            return None
        arrays = [np.nan_to_num(a.real.astype(np.float32)).ravel() for a in new.values() if a.size]
        return [float(n) for a in arrays for n in (a[0], a[-1], a.mean(dtype=float))]

    def _checked(self, result: object) -> Batch:
        if not isinstance(result, Batch):
            raise TypeError(
                f"The {self._label} returned {type(result).__name__}, but must return a Batch. "
                "End it with: return batch._replace(x=...), or: return adapters.Batch(x, y)"
            )
        if not jax.tree.leaves(result.x):
            raise ValueError(f"The {self._label} returned a Batch whose x holds no array.")
        for path, leaf in by_path(result).items():
            if not (is_array(leaf) or isinstance(leaf, int | float)):
                what = f"a {type(leaf).__name__} as {path}"
                raise TypeError(f"The {self._label} returned {what}, but it must be an array.")
        return jax.tree.map(jnp.asarray, result)


def are_same(before: PyTree, after: PyTree) -> bool:
    """Whether a function gave back the very arrays that it was given."""
    return [*map(id, jax.tree.leaves(before))] == [*map(id, jax.tree.leaves(after))]


class Preprocessed(StepsWrapper):
    """Other `Steps`, which see only preprocessed batches."""

    def __init__(self, inner: Steps, preprocess: Preprocess) -> None:
        super().__init__(inner)
        self._preprocess = preprocess

    def init(self, rng: jax.Array, batch: Batch) -> TrainState:
        # Not as in training, for this may be a batch to predict on.
        return self._inner.init(rng, self._preprocess(batch, rng, False, jnp.int32(0)))

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(batch := [*args, *kwargs.values()][-1], Batch):
            return super()._call(name, *args, **kwargs)
        state, training = args[0], name not in ("test", "predict")
        batch = batch._replace(sample_weight=None) if name == "predict" else batch
        result = self._preprocess(batch, state.key(), training, state.step)
        if batch.sample_weight is not None and result.sample_weight is None:
            refuse(
                "unweighted",
                self.step_config.allow,
                "preprocess returned a Batch without the sample_weight that it was given, so the "
                "weights would be ignored. Pass them on, in the order of the rows that it returns: "
                "batch._replace(x=..., y=...).",
            )
        return super()._call(name, state, *args[1:-1], result)
