"""`preprocess=`: a function that each batch goes through, on the device, before any step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from adapters._core.batch import Batch
from adapters._core.errors import warn
from adapters._core.injection import Injector, name_of
from adapters._core.keys import named_key
from adapters._core.paths import map_by_path
from adapters._core.scopes import part
from adapters._core.trees import Params, Preds, States, is_array
from adapters._step.report import Report
from adapters._step.state import TrainState
from adapters._step.steps import Steps

SCOPE = "preprocess"


class Preprocess:
    """The user's function, called by injection and checked."""

    def __init__(self, f: Callable[..., Batch]) -> None:
        if not callable(f) or isinstance(f, type):
            raise TypeError(f"preprocess takes a function such as f(batch, rng), got {f!r}.")
        self._f, self._label = f, f"preprocess function {name_of(f)!r}"
        self._injector = Injector(f, self._label, fill_kwargs=True)

    def __call__(self, batch: Batch, key: jax.Array, training: bool, step: jax.Array) -> Batch:
        given = jax.tree.map(jnp.asarray, batch)  # New containers, in case it writes into them.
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
        return self._checked(batch, result)

    def sample(self, batch: Batch, training: bool = False) -> Batch:
        """One possible result, for what needs shapes or typical values."""
        return self(batch, jax.random.key(0), training, jnp.int32(0))

    def _checked(self, batch: Batch, result: object) -> Batch:
        def checked(path: str, leaf: Any) -> jax.Array:
            if not (is_array(leaf) or isinstance(leaf, int | float)):
                raise TypeError(
                    f"The {self._label} returned a {type(leaf).__name__} as {path}, but a Batch "
                    "holds only arrays."
                )
            return jnp.asarray(leaf)

        if not isinstance(result, Batch):
            raise TypeError(
                f"The {self._label} returned {type(result).__name__}, but must return a Batch. "
                "End it with: return batch._replace(x=...), or: return adapters.Batch(x, y)"
            )
        if not jax.tree.leaves(result.x):
            raise ValueError(f"The {self._label} returned a Batch whose x holds no array.")
        if batch.sample_weight is not None and result.sample_weight is None:
            warn(
                f"The {self._label} returned a Batch without the sample_weight that it was given, "
                "so the weights are ignored. Pass them on, as batch._replace(x=...) does."
            )
        return map_by_path(checked, result)


class Preprocessed:
    """Other `Steps`, which see only preprocessed batches."""

    def __init__(self, inner: Steps, preprocess: Preprocess) -> None:
        self._inner, self._preprocess = inner, preprocess
        self.adapter, self.recipe = inner.adapter, inner.recipe

    def init(self, rng: jax.Array, batch: Batch) -> TrainState:
        # Not as in training, for this may be a batch to predict on.
        return self._inner.init(rng, self._preprocess(batch, rng, False, jnp.int32(0)))

    def start(self, rng: jax.Array, params: Params, states: States) -> TrainState:
        return self._inner.start(rng, params, states)

    def restart(self, state: TrainState) -> TrainState:
        return self._inner.restart(state)

    def fitted(self, state: TrainState, to: Batch | list[str]) -> TrainState:
        return self._inner.fitted(state, self._of(state, to, True) if isinstance(to, Batch) else to)

    def train(self, state: TrainState, batch: Batch) -> tuple[TrainState, Report]:
        return self._inner.train(state, self._of(state, batch, True))

    def test(self, state: TrainState, batch: Batch) -> Report:
        return self._inner.test(state, self._of(state, batch, False))

    def predict(self, state: TrainState, batch: Batch) -> tuple[Preds, States]:
        return self._inner.predict(state, self._of(state, batch, False))

    def flush(self, state: TrainState) -> TrainState:
        return self._inner.flush(state)

    def _of(self, state: TrainState, batch: Batch, training: bool) -> Batch:
        return self._preprocess(batch, state.key(), training, state.step)
