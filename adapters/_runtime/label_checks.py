"""The labels that a step's losses and metrics will see, brought to the host to be checked."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.batch import Batch
from adapters._core.trees import Array
from adapters._data.source import Block, Source
from adapters._runtime.data_checks import check_labels
from adapters._runtime.explicit_axes import has_explicit_axes
from adapters._runtime.programs import TestProgram
from adapters._runtime.split_checks import check_split
from adapters._runtime.traced import Settings
from adapters._runtime.training import TrainProgram
from adapters._runtime.under_mesh import under
from adapters._step.preprocess import Preprocess, are_same


class LabelChecks:
    """Checks the labels for one program, after computing any that `preprocess` makes or changes."""

    def __init__(
        self, program: TrainProgram | TestProgram, preprocess: Preprocess | None, settings: Settings
    ) -> None:
        self._scored = scored = program.report.scored
        self._peers = settings.placement.peers
        self._check = functools.partial(check_labels, scored)
        self._are_raw = preprocess is None or not any(one.scorer.label_kind for one in scored)
        self._are_classes = False
        if preprocess is None or self._are_raw:
            return
        training, placement = isinstance(program, TrainProgram), settings.placement
        # One device will do, unless `preprocess` may hold arrays that are typed by the whole mesh.
        if self._peers.count > 1 or not has_explicit_axes(placement):
            placement = placement.on_one_device()

        def labels(batch: Batch) -> Batch:
            return under(placement, preprocess.sample, batch, training)._replace(x=None)

        def look(batch: Batch) -> None:
            result = labels(batch)
            self._are_raw = are_same(batch[1:], result)
            kinds = (leaf.dtype for leaf in jax.tree.leaves(result.y))
            self._are_classes = any(jnp.issubdtype(kind, jnp.integer) for kind in kinds)

        def of_block(data: Batch, picks: Array | None) -> Batch:
            if picks is None:
                return jax.lax.map(labels, data)
            return jax.lax.map(lambda rows: labels(jax.tree.map(lambda a: a[rows], data)), picks)

        if not settings.eager and self._peers.count == 1:
            jax.eval_shape(look, program.traced.batch_shapes)
        settings = settings._replace(placement=placement)
        self._of_batch = settings.compile(labels, placement.replicated)
        self._of_block = placement.jit(of_block, placement.replicated, ())

    def before(self, source: Source) -> None:
        """Check all that is at hand before the first step."""
        if self._are_raw:
            source.check_with(self._check)
            if source.split is not None:
                check_split(self._scored, *source.split, self._peers)
            return
        self._check(jax.device_get(self._of_batch(source.sample)))
        # Computing all labels twice is worth it for classes, of which one may be out of range.
        for block in source.at_hand() if self._are_classes else ():
            self._check_computed(block)

    def on_arrival(self, block: Block) -> None:
        """Check a block of a stream."""
        if block.unchecked is not None and self._are_raw:
            self._check(block.unchecked, block.origin)
        elif block.unchecked is not None and self._are_classes:
            self._check_computed(block)

    def _check_computed(self, block: Block) -> None:
        def rows(stacked: jax.Array) -> np.ndarray:
            return np.asarray(stacked)[: block.steps].reshape(-1, *stacked.shape[2:])

        self._check(jax.tree.map(rows, self._of_block(block.data, block.picks)))
