"""The programs of one engine, by their kind, `jax_enable_x64` and the shapes of their batch."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np

from adapters._core.batch import Batch
from adapters._core.errors import warn
from adapters._core.trees import Array
from adapters._runtime.live_state import has_x64
from adapters._runtime.programs import PredictProgram, Program

P = TypeVar("P", bound=Program)

_MANY_SHAPES = 16
_ONE_ARRAY = jax.tree.structure(Batch(0))


class Shelf:
    """A cache of programs, which warns once if the batches come in very many shapes."""

    def __init__(self) -> None:
        self._programs: dict[tuple[Hashable, ...], Any] = {}
        self._warned = False

    def clear(self) -> None:
        self._programs = {}

    def get(
        self, kind: type[P], data: Batch, stacked: int, rows: int | None, make: Callable[[Batch], P]
    ) -> P:
        """The program for batches like `data` less `stacked` leading axes, with `rows` if given."""
        leaves, structure = jax.tree.flatten(data)
        first, rest = ((), stacked) if rows is None else ((rows,), stacked + 1)
        shapes = [(first + leaf.shape[rest:], leaf.dtype) for leaf in leaves]
        key = (kind, has_x64(), structure, *shapes)
        if (program := self._programs.get(key)) is None:
            batch = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*s) for s in shapes])
            self._programs[key] = program = make(batch)
            if program.traced.jaxpr is not None:
                self._warn_of_many(kind, batch)
        return program

    def predicting(self, x: Array) -> PredictProgram | None:
        """The program that predicts for one array like this, if there is one."""
        return self._programs.get((PredictProgram, has_x64(), _ONE_ARRAY, (x.shape, x.dtype)))

    def working_bytes(self) -> int:
        """Roughly the most memory that any program needs beside its arguments."""
        programs = list(self._programs.values())  # Another thread may add one meanwhile.
        return max(program.traced.working_bytes for program in programs)

    def _warn_of_many(self, kind: type[P], batch: Batch) -> None:
        count = sum(key[0] is kind for key in list(self._programs))
        if count > _MANY_SHAPES and not self._warned:
            self._warned = True
            warn(
                f"This model has compiled {count} versions of one step, because JAX compiles anew "
                f"for each batch shape; the latest is {jax.tree.map(np.shape, batch.x)}. Rows add "
                "at most batch_size shapes, but other axes have no bound. To compile less, pad "
                "sequences to a few fixed lengths, and keep batch_size small and fixed."
            )
