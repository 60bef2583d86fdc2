"""What the checkpoints of older format versions lack."""

from collections.abc import Collection
from typing import Any

from adapters._runtime.engine import Engine
from adapters._saving.archive import Saved

RUN_DEFAULTS: dict[str, Any] = {
    "begun": False,
    "fingerprint": None,
    "validated": 0,
    "validations": 0,
    "history_pages": (),
    "step_pages": (),
    "windows": (),
}
"""The keys of a checkpoint's `run` that version 1 may lack."""


def regroup(engine: Engine, saved: Saved, needed: Collection[str]) -> None:
    """Learn from a checkpoint's accumulated batches at once, unless their groups are the `needed`.

    Before version 3, terms that had different weights for each row were gathered as one.
    """
    groups = {path for path in engine.state.paths if "pending/groups/" in path}
    if saved.version < 3 and not groups <= set(needed):
        engine.flush()
