"""Steps that all processes take together, so that none waits for one that has failed."""

import builtins
import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from adapters._core.errors import DamagedFileError

T = TypeVar("T")


def several() -> bool:
    """Whether this run has more than one process."""
    return jax.process_count() > 1


def on_all(step: Callable[[], T]) -> T:
    """Run `step` in every process. If it fails in one, it raises in all."""
    return _together(step, share=False)


def on_first(step: Callable[[], T]) -> T:
    """Run `step` in the first process. All get its result, which must be JSON, or its error."""
    return _together(step if jax.process_index() == 0 else lambda: None, share=True)


def all_true(step: Callable[[], bool]) -> bool:
    """Like `on_all`, and say whether `step` gave True in every process."""
    result = on_all(step)
    return all(_exchange(result)) if several() else result


def gather(value: Any) -> list[Any]:
    """Every process's value, which must be JSON."""
    return _exchange(value) if several() else [value]


def _together(step: Callable[[], Any], share: bool) -> Any:
    if not several():
        return step()
    try:
        result = step()
    except Exception as error:
        _exchange({"error": _describe(error)})
        raise
    outcomes = _exchange({"result": result if share else None})
    for index, outcome in enumerate(outcomes):
        if "error" in outcome:
            kind, args = outcome["error"]
            error_type = (
                DamagedFileError if kind == DamagedFileError.__name__ else getattr(builtins, kind)
            )
            failure = error_type(*args)
            failure.add_note(f"This happened in process {index}.")
            raise failure
    return outcomes[0]["result"] if share else result


def _describe(error: Exception) -> tuple[str, list[Any]]:
    if isinstance(error, OSError) and error.errno:
        return "OSError", [error.errno, error.strerror, error.filename and str(error.filename)]
    kinds = (DamagedFileError, ValueError, TypeError, ImportError, OSError)
    kind = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
    return kind.__name__, [str(error)]


def _exchange(value: Any) -> list[Any]:
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    # Few distinct lengths mean few compilations.
    padded = text.ljust(max(1024, 1 << longest.bit_length()))
    rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [json.loads(row.tobytes()) for row in rows]
