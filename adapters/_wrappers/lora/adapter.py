"""`lora`, and the adapter that it returns."""

from collections.abc import Callable, Iterable
from typing import Any

import jax

from adapters._core.added import collect
from adapters._core.contract import (
    Adapter,
    Call,
    LayerOutputs,
    OutputStates,
    Refrozen,
    Weights,
    calling_of,
    origins_of,
)
from adapters._core.errors import check_count, check_number
from adapters._core.keys import named_key
from adapters._core.paths import by_path, globs, join, replace_by_path
from adapters._core.registry import adapt_with
from adapters._core.rewriting import substituted
from adapters._core.ties import Origin, copies
from adapters._core.trees import Params, Preds, PyTree, States, conform, shapes_of, strong
from adapters._core.wrapping import Wrapper, starting_from, with_calling
from adapters._wrappers.lora import factors
from adapters._wrappers.lora.factors import NAMES, Factors, Tuned
from adapters._wrappers.lora.selection import Selection
from adapters._wrappers.lora.weight_axes import Use, uses
from adapters._wrappers.retracing import call_under


def lora(
    module: Any,
    paths: str | Iterable[str],
    *,
    rank: int = 8,
    alpha: float | None = None,
    train: str | Iterable[str] = (),
) -> Adapter:
    """Freeze a module of any framework, and train a low-rank change to some of its matrices.

    Each selected matrix `W` acts as `W + (alpha / rank) * A @ B`, which starts equal to `W`. The
    factors' paths are the matrix's, then `lora_a` and `lora_b`. `to_module()` merges them in.

    Args:
        module: Anything that `Model` takes.
        paths: A glob, or several, that select the matrices, such as `"*/attention/*"`.
        rank: The inner size of `A @ B`.
        alpha: The size of the change; by default `rank`.
        train: Globs of the module's own weights that train as well, such as a new head.

    Returns:
        An adapter, to pass to `Model`.

    >>> adapter = lora(lambda params, x: x @ params["w"], "w", rank=4)
    """
    rank = check_count("rank", rank)
    alpha = float(rank) if alpha is None else check_number("alpha", alpha)
    if not (patterns := globs("paths", paths)):
        raise ValueError("paths is empty, so no matrix would be tuned. Pass a glob such as '*'.")
    # Model says later whether the module must have a forward pass.
    inner = adapt_with(module, for_losses=True, optimized=True)
    if isinstance(inner, Lora):
        raise TypeError("This module has factors already. List all its matrices in one lora call.")
    adapter = Lora(inner, patterns, globs("train", train), rank, alpha)
    adapter.initial_weights()  # If the module has its weights, a wrong pattern is reported now.
    return adapter


class Lora(Wrapper):
    """What `lora` returns. Its params are a `Tuned`, which has no factors until it is built."""

    def __init__(
        self,
        inner: Adapter,
        paths: tuple[str, ...],
        train: tuple[str, ...],
        rank: int,
        alpha: float,
    ) -> None:
        super().__init__(inner)
        self._paths, self._train, self._rank, self._alpha = paths, train, rank, alpha
        self._given: Factors = {}

    def __repr__(self) -> str:
        return f"lora({self.inner!r}, rank={self._rank})"

    def init(self, rng: jax.Array) -> Call:
        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            preds, own, states = self.inner.init(rng)(*args, **kwargs)

            def run(params: Params) -> Preds:
                return self.apply(params, states, True, rng)(*args, **kwargs).preds

            return OutputStates(preds, self._completed(own, rng, run), states)

        return call

    def apply(self, params: Tuned, states: States, training: bool, rng: jax.Array) -> Call:
        inner = self._told_what_is_frozen(params)

        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            sums = params.sums()
            with_sums = call_under(
                lambda forward: substituted(forward, list(sums.values())),
                lambda own: inner.apply(own, states, training, rng),
                params.own,
                sums,
            )
            return with_sums(*args, **kwargs)._replace(params=params)

        return call

    def to_module(self, params: Tuned, states: States) -> Any:
        params.require_lossless_merge()
        return self.inner.to_module(params.merged(), states)

    def initial_weights(self) -> Weights | None:
        if (weights := self.inner.initial_weights()) is None:
            return None
        self._selection(weights[0])
        return Tuned(weights[0], self._given, self._rank, self._alpha), weights[1]

    def layer_outputs(self, params: Tuned, states: States) -> Callable[..., LayerOutputs]:
        return self.inner.layer_outputs(params.merged(), states)

    @property
    def stages(self) -> dict[str, Adapter]:
        raise AttributeError(
            "The stages of a chain under lora would run without their factors. Give each stage "
            "its own: chain(body=lora(body, ...), head=head)."
        )

    def _starting_from(self, params: Params, states: States) -> Adapter:
        own, given = factors.taken_apart(params)
        other = self._around(starting_from(self.inner, own, states))
        other._given = jax.tree.map(strong, given) or self._given  # noqa: SLF001
        other.initial_weights()  # A pattern that does not fit these is reported now.
        return other

    def _completed(self, params: Params, rng: jax.Array, run: Callable[[Params], Any]) -> Tuned:
        own, _ = factors.taken_apart(params)
        weights, firsts = by_path(own), self._selection(own).matrices
        found = self._uses(own, [path for path in firsts if weights[path].ndim > 2], run)
        made: Factors = {}
        for path, first in firsts.items():
            key = named_key(rng, join(first, NAMES[0]))
            pair = factors.start(key, weights[path], self._rank, found.get(first))
            made |= {join(path, name): factor for name, factor in zip(NAMES, pair, strict=True)}
        made = conform("params", self._given, made) if self._given else made
        return Tuned(own, made, self._rank, self._alpha)

    def _frozen(self, params: Tuned) -> set[str]:
        return self._selection(params.own).frozen

    def _refrozen(self, params: Params, states: States) -> Refrozen:
        """`paths` and `train` say what trains, whatever the module says later."""
        return self, params, states

    def _origins(self, params: Params) -> dict[str, Origin]:
        found = dict(origins_of(self.inner, factors.taken_apart(params)[0]))
        for group in copies(found)[0]:  # The factors of tied weights are tied too.
            for name in NAMES:
                found |= dict.fromkeys((join(path, name) for path in group), Origin(object()))
        return found

    def _selection(self, own: Params) -> Selection:
        """Raises unless the patterns fit these params."""
        return Selection(self.inner, own, self._paths, self._train)

    def _uses(self, own: Params, paths: list[str], run: Callable[[Params], Any]) -> dict[str, Use]:
        """Trace how these weights are used: a shape cannot tell stacked matrices from heads."""
        if not paths:
            return {}

        def traced(weights: list[jax.Array]) -> None:
            bare = replace_by_path(own, dict(zip(paths, weights, strict=True)))
            with collect():
                run(Tuned(bare, {}, self._rank, self._alpha))

        weights = by_path(own)
        jaxpr = jax.make_jaxpr(traced)(shapes_of([weights[path] for path in paths]))
        return {paths[place]: use for place, use in uses(jaxpr).items()}

    def _told_what_is_frozen(self, params: Tuned) -> Adapter:
        """The inner adapter, whose parts with nothing to train keep their mode, as if frozen."""
        calling = calling_of(self.inner)
        frozen = self._frozen(params) - {path.rpartition("/")[0] for path in params.factors}
        still = {join(calling.place, path) for path in frozen}
        by_user = calling.frozen or (lambda path: False)
        return with_calling(self.inner, frozen=lambda path: path in still or by_user(path))
