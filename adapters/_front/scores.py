"""What `evaluate` and its kin return: a dict, or for a Keras script, the numbers."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from adapters._runtime.engine import Engine
from adapters._step.report import SKIPPED
from adapters.callbacks._base import Logs


def as_asked(engine: Engine, logs: Logs, return_dict: bool | None) -> Any:
    if return_dict or (return_dict is None and "loss" not in engine.options["inherited"]):
        return logs
    values = _values(logs)
    if return_dict is not None:
        return values[0] if len(values) == 1 else values
    return Score(logs) if len(values) == 1 and np.ndim(values[0]) == 0 else Scores(logs)


class Scores(dict[str, Any]):
    """Logs by name, which also unpack, index and convert as Keras's list of their values does."""

    def __iter__(self) -> Iterator[Any]:
        return iter(_values(self))

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else _values(self)[key]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(_values(self), dtype)


class Score(float):
    """A lone loss: the number that Keras returns, which can also be read as a dict of logs."""

    _logs: Scores
    __iter__ = None  # Or NumPy and pandas would take it for a sequence.

    def __new__(cls, logs: Logs) -> Self:
        score = super().__new__(cls, _values(logs)[0])
        score._logs = Scores(logs)
        return score

    def __reduce__(self) -> tuple[type, tuple[Logs]]:
        return Score, (dict(self._logs),)

    def __getitem__(self, key: str | int) -> Any:
        return self._logs[key]

    def __contains__(self, key: str) -> bool:
        return key in self._logs

    def __getattr__(self, name: str) -> Any:
        if name not in ("keys", "values", "items", "get"):
            raise AttributeError(f"A number has no attribute {name!r}. Pass return_dict=True.")
        return getattr(self._logs, name)


def _values(logs: Logs) -> list[Any]:
    return [value for key, value in logs.items() if key != SKIPPED]
