"""The first call of an epoch, made while Python still ends the epoch before.

Between two short epochs the device would wait for the logs and the callbacks. So it goes on from
a copy of the state, and the result is used only if that very call is then asked for.
"""

import operator
from typing import NamedTuple

import numpy as np

from adapters._data.source import Block
from adapters._runtime.engine import Engine
from adapters._runtime.programs import TrainProgram
from adapters._runtime.state_store import Leaves, StateStore
from adapters._runtime.traced_step import Carry


class _Call(NamedTuple):
    program: TrainProgram
    state: StateStore
    version: int
    block: Block
    result: tuple[Leaves, Carry]


class HeadStart:
    """Makes the early calls of one `fit`, until one of them goes unused."""

    def __init__(self) -> None:
        self._call: _Call | None = None
        self._is_worthwhile = True

    def begin(self, engine: Engine, block: Block | None) -> None:
        """Start on the block that the next epoch is expected to begin with."""
        if block is None or not self._is_worthwhile:
            return
        program, state = engine.program(TrainProgram, block), engine.state
        if program.can_try and block.steps < program.pace.steps:
            self._call = _Call(program, state, state.version, block, program.try_out(state, block))

    def take(
        self, program: TrainProgram, state: StateStore, carry: Carry, block: Block, part: range
    ) -> Carry | None:
        """If this is the call that was made, give the state its result, and return the totals."""
        call, self._call = self._call, None
        if call is None:
            return None
        self._is_worthwhile = (
            call[:3] == (program, state, state.version)
            and all(map(operator.is_, block.data, call.block.data))
            and carry is program.start
            and part == range(call.block.steps)
            and np.array_equal(np.asarray(block.picks), np.asarray(call.block.picks))
        )
        return state.run(lambda *_: call.result) if self._is_worthwhile else None

    def close(self) -> None:
        self._call = None
