"""What the standard steps reported while a subclass's step called them.

`super().train_step` gives a subclass plain arrays, so the sums behind them come this way.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

from adapters._core.compat import get_opaque_trace_state
from adapters._core.trees import States
from adapters._step.report import Report, Scored


@dataclasses.dataclass
class Record:
    """The `reports` of the standard steps, and the `states` that each call of the module left.

    Both leave out what was made under a JAX transform, whose arrays must not escape from it.
    """

    reports: list[Report] = dataclasses.field(default_factory=list)
    states: list[States] = dataclasses.field(default_factory=list)
    scored: tuple[Scored, ...] = ()
    weight_sources: tuple[str, ...] = ()
    trained: bool = False
    trace: object = dataclasses.field(default_factory=get_opaque_trace_state)


_open: contextvars.ContextVar[Record | None] = contextvars.ContextVar("record", default=None)


@contextlib.contextmanager
def recording() -> Iterator[Record]:
    token = _open.set(record := Record())
    try:
        yield record
    finally:
        _open.reset(token)


def note(report: Report) -> None:
    """Add a report to the open record, if there is one."""
    if (record := _open.get()) is None:
        return
    record.scored = tuple(dict.fromkeys(record.scored + report.scored))
    record.weight_sources += report.weight_sources
    record.trained |= report.finite is not None
    if record.trace == get_opaque_trace_state():
        record.reports.append(report)
        record.states.append(report.states)


def note_states(states: States) -> None:
    """Add what a prediction left to the open record, if there is one."""
    if (record := _open.get()) is not None and record.trace == get_opaque_trace_state():
        record.states.append(states)
