"""Keeps a model and the user's own module alike, where the module's framework trains in place."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.batch import Batch
from adapters._core.contract import Adapter, Options, Weights
from adapters._core.foreign import LinkedModule
from adapters._core.paths import by_path, replace_by_path
from adapters._core.trees import Params, States, is_abstract, seed_key
from adapters._runtime import weights
from adapters._runtime.engine import Engine
from adapters._runtime.initialize import StartingWeights
from adapters._runtime.state_store import Changes, FrozenLeaves, Leaves, overlaid
from adapters._sharding.placement import OneDevice

may_link = contextvars.ContextVar("may_link", default=True)
"""False while an ensemble makes its members, which may well share one module."""

ITERATIONS = "opt_state/variables/0"


class Link:
    """Between calls, the module is the truth; during one, the engine is.

    The module gets copies of the arrays, since its framework may donate them as we do.

    Args:
        adapt: Makes a new adapter of the module as it now is.
        follows_seed: Whether the user gave no seed, so that the framework's global one counts.
    """

    def __init__(
        self, module: LinkedModule, adapt: Callable[[], Adapter], follows_seed: bool
    ) -> None:
        self.linked, self._adapt, self._follows_seed = module, adapt, follows_seed
        self._calls: list[tuple[int, str]] = []  # The thread and method of each open call.
        self._is_eager = module.is_eager
        self._written: tuple[Any, ...] = ()
        self._watched: tuple[Any, ...] = ()
        self._targets: dict[str, tuple[int, str]] = {}  # The place and dtype of each variable.
        self._unconfirmed: Any = None  # An optimizer that Keras would have replaced by now.

    @contextlib.contextmanager
    def during_call(self, engine: Engine, method: str) -> Iterator[None]:
        """Follow the module before a call, and bring it up to date afterwards.

        A call from a batch hook leaves it behind, as it found it: copying would slow each step.
        """
        call = threading.get_ident(), method
        with engine.following():
            if not self._is_within_call():
                self._follow(engine, method)
            elif self._is_current(engine):
                self._read(engine)
            was_current = self._is_current(engine)
            self._calls.append(call)
        try:
            yield
        finally:
            with engine.lock:
                self._calls.remove(call)
                if was_current or not self._is_within_call():
                    self.write(engine)

    def module(self, engine: Engine) -> Any:
        """The user's module, up to date."""
        self.write(engine)
        return self.linked.module

    def read(self, engine: Engine) -> None:
        """Take the weights that a callback has assigned."""
        with engine.following():
            if self._is_current(engine):
                self._read(engine)

    def write(self, engine: Engine) -> None:
        """Give the module the weights that `predict` uses, and its optimizer the state of ours."""
        with engine.lock:
            if self._is_current(engine):
                return
            if engine.built:
                self._write_state(engine)
            else:
                given = by_path(engine.start.params, "params") | by_path(
                    engine.start.states, "states"
                )
                given = {path: one for path, one in given.items() if not is_abstract(one)}
                if given:
                    dtypes = self.linked.watch(given)
                    self.linked.write({p: jnp.array(given[p], dtypes[p]) for p in dtypes})
            self._written = _version(engine)

    def keep(self, engine: Engine, reader: Engine, changed: Changes) -> None:
        """Keep what a pass without training has done to the states, such as a stateful RNN's.

        `reader` ran the pass. It is the engine or a snapshot, which may be out of date.
        """
        with engine.lock:
            if changed and reader.version is engine.version:
                with engine.state.locked() as state:
                    leaves, structure = jax.tree.flatten(state)
                    engine.adopt(jax.tree.unflatten(structure, overlaid(leaves, changed)))

    def compile(self, engine: Engine, given: Options, others: Options) -> None:
        """Compile the module with what it can take, and give the engine all."""
        with engine.lock:
            self.write(engine)
            is_own = self.linked.owns(engine.config.optimizer)
            is_unsaid = is_own and "optimizer" not in given and given.get("loss") is not None
            if is_own and self.linked.owns(given.get("optimizer")):  # It goes on with its state.
                given, self._unconfirmed = _without(given, ["optimizer"]), None
            inherited = {name: given[name] for name in given if name in engine.config.inherited}
            with self.linked.compiled(inherited, others) as taken:
                self._adapt_again(engine, taken, _without(given, taken))
            if is_unsaid:
                self._unconfirmed = engine.config.optimizer

    def _is_within_call(self) -> bool:
        """Whether this thread is in a call, or any is in a `fit`, whose loaders may call too."""
        return any(at == threading.get_ident() or method == "fit" for at, method in self._calls)

    def _is_current(self, engine: Engine) -> bool:
        return _are_same(self._written, _version(engine))

    def _follow(self, engine: Engine, method: str) -> None:
        self.write(engine)
        # A GAN's loop freezes one model while it trains the other, and predicts with both.
        training = method in ("fit", "train_on_batch")
        changed = self.linked.changed(training or method == "summary" or not engine.built)
        assigned = self._read(engine)
        if changed or (assigned and not engine.built):
            compiled, is_tuned = changed or ([], False)
            is_tuned |= not engine.built and any(p.startswith("opt_state/") for p in assigned)
            if is_tuned and self.linked.owns(engine.config.optimizer):
                compiled = [*compiled, "optimizer"]
            self._adapt_again(engine, compiled, {})
        if self._follows_seed and (seed := self.linked.seed) not in (None, engine.seed):
            engine.config = engine.config.replace(seed=seed)
            if engine.built:
                with engine.state.locked() as state:
                    engine.adopt(state.replace(rng=seed_key(seed)))
                self._written = _version(engine)
        if training and self._unconfirmed and self._unconfirmed is engine.config.optimizer:
            raise ValueError(
                "compile was given a loss and no optimizer, where Keras starts a new RMSprop. Say "
                "which you mean: model.compile(optimizer='rmsprop'), or "
                "model.compile(optimizer=model.optimizer) to go on with the present one."
            )

    def _read(self, engine: Engine) -> Collection[str]:
        """Put the arrays that the user has assigned into the state, and return their paths."""
        assigned = self.linked.assigned()
        if not (assigned and engine.built):
            return assigned
        with engine.state.locked() as state:
            ours, new = by_path(state), {p: np.array(one) for p, one in assigned.items()}
            # The framework's own `predict` gives each variable a new array of the same values.
            new = {
                path: one
                for path, one in new.items()
                if path in ours
                and one.tobytes() != np.array(ours[_source(engine, path)], one.dtype).tobytes()
            }
            new |= {f"ema_{path}": one for path, one in new.items() if f"ema_{path}" in ours}
            fields = {path.partition("/")[0] for path in new}
            if "opt_state" in fields:
                engine.adopt(state.replace(opt_state=_with(state, "opt_state", new)))
            if fields := fields - {"opt_state"}:
                weights.assign(engine, **{field: _with(state, field, new) for field in fields})
        self._written = _version(engine)
        return assigned

    def _write_state(self, engine: Engine) -> None:
        state, optimizers = engine.state, engine.step_config.optimizers
        optimizer = optimizers.sole_foreign if optimizers else None
        has_stepped = ITERATIONS in state.paths and state.number(ITERATIONS) > 0
        watched = state.paths, state.fixed, optimizer, has_stepped, engine.step_config.use_ema
        if not _are_same(self._watched, watched):
            is_unchanged = self.linked.changed(with_trainable=True) is None
            engine.start.adapter._info().build(self.linked.module)
            dtypes = self.linked.watch(state.paths, optimizer, has_stepped)
            self._targets = {p: (state.paths[_source(engine, p)], dtypes[p]) for p in dtypes}
            self._watched, self._written = watched, ()
            if is_unchanged:  # What we have built is no change of the user's.
                self.linked.note()
        fixed = state.fixed.places if _only_steps(self._written, engine) else ()
        targets = {path: one for path, one in self._targets.items() if one[0] not in fixed}
        copies = state.call(_copies, tuple(targets.values()))
        if not isinstance(engine.placement, OneDevice):
            copies = map(_local, copies)
        self.linked.write(dict(zip(targets, copies, strict=True)))

    def _adapt_again(self, engine: Engine, compiled: Collection[str], given: Options) -> None:
        """Follow the module's layers, and those of its `compiled` options. The weights stay."""
        start, old = StartingWeights(self._adapt()), engine.start
        own = start.adapter._info().compiled
        names = {*compiled, *["loss_weights"] * ("loss" in compiled)}
        options = {name: own[name] for name in names} | given
        options["inherited"] = engine.config.inherited | names
        like, regroup = start.adapter.initial_weights(), None
        if like is None and not engine.built:
            start = start.given(old.params, old.states)
        if engine.built:
            if like is None:
                shapes = engine.another(start, **options).abstract_state(
                    engine.sample or Batch(None)
                )
                like = shapes.params, shapes.states
            with engine.state.locked() as state:
                ours, theirs = _shapes(state.params, state.states), _shapes(*like)
            if ours[0] | ours[1] != theirs[0] | theirs[1]:  # It has gained or lost layers.
                engine.another(start, **options)  # An error must change nothing.
                engine.unbuild()
            elif ours != theirs:
                regroup = _regrouping(like)
        if self._is_eager != self.linked.is_eager:
            options["run_eagerly"] = self.linked.is_eager
        engine.configure(start, regroup, **options)
        self._is_eager = self.linked.is_eager
        self.linked.note()
        self.linked.watch(())
        self._watched = self._written = ()
        self.write(engine)


@functools.partial(jax.jit, static_argnums=1)
def _copies(leaves: Leaves, targets: tuple[tuple[int, str], ...]) -> Leaves:
    return [jnp.array(leaves[place], dtype) for place, dtype in targets]


def _version(engine: Engine) -> tuple[Any, ...]:
    """Changes whenever the weights that `predict` uses may have."""
    if not engine.built:
        return engine.start.params, engine.start.states
    state = engine.state
    return state, engine.step_config.use_ema, state.version - state.updates, state.updates


def _are_same(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    pairs = zip(a, b, strict=False)
    return len(a) == len(b) and all(
        x is y or (type(x) in (int, FrozenLeaves) and x == y) for x, y in pairs
    )


def _only_steps(since: tuple[Any, ...], engine: Engine) -> bool:
    """Whether only training has changed the state, so the frozen weights are as they were."""
    return _are_same(since[:-1], _version(engine)[:-1])


def _source(engine: Engine, path: str) -> str:
    average = f"ema_{path}"
    return average if engine.step_config.use_ema and average in engine.state.paths else path


def _local(array: jax.Array) -> jax.Array:
    """A replica of an array on a mesh, since the framework's own code runs on one device."""
    return jnp.asarray(np.asarray(array)) if array.is_fully_replicated else array


def _with(state: Any, field: str, values: Mapping[str, Any]) -> Any:
    return replace_by_path(getattr(state, field), values, field)


def _without(options: Options, names: Collection[str]) -> Options:
    return {name: one for name, one in options.items() if name not in names}


def _shapes(params: Params, states: States) -> list[dict[str, Any]]:
    return [{p: (a.shape, a.dtype) for p, a in by_path(part).items()} for part in (params, states)]


def _regrouping(like: Weights) -> Callable[[Params, States], Weights]:
    def regroup(params: Params, states: States) -> Weights:
        values = by_path(params) | by_path(states)
        return replace_by_path(like[0], values), replace_by_path(like[1], values)

    return regroup
