"""The errors for what a PyTorch module does and a JAX program cannot."""

import dataclasses
import os
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType
from typing import NamedTuple, NoReturn

import torch

from adapters._core.errors import listing
from adapters._core.injection import name_of
from adapters.backends.torch import private_api

_OURS = f"{Path(__file__).parents[2]}{os.sep}"
_NOT_THE_USERS = f"{Path(torch.__file__).parent}{os.sep}", _OURS
_STANDARD = os.path.dirname(os.__file__)

_WAYS_ROUND = {
    "layerdrop": "Set each layerdrop of its config to 0 when you load it.",
    "pack_padded_sequence": (
        "Run the layer on the padded batch, and take each row's output at its length."
    ),
    "expert_hit": "Load it with experts_implementation='grouped_mm'.",
    "modeling_deberta": "Load it with problem_type='single_label_classification'.",
    "num_batches_tracked": "Give its BatchNorm layers a momentum.",
    "_compute_mask_indices": "Load it with apply_spec_augment=False.",
}
"""By a word in the file's name or the line at fault, what is known to help."""


class Line(NamedTuple):
    """A line of the user's model."""

    file: str
    number: int
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number} (`{self.code.strip()}`)"

    @classmethod
    def last_of(cls, lines: Sequence["Line"]) -> "Line | None":
        """The innermost line outside PyTorch and this package, or else outside this package."""
        lines = [one for one in lines if not one.file.startswith(("<", _OURS))]
        lines = [one for one in lines if os.path.dirname(one.file) != _STANDARD]
        own = [one for one in lines if not one.file.startswith(_NOT_THE_USERS)]
        layers = [
            one for one in lines if f"nn{os.sep}modules" in one.file and "_call" not in one.code
        ]
        return next(reversed(own or layers), None)

    @classmethod
    def of(cls, frames: Sequence[traceback.FrameSummary]) -> "Line | None":
        return cls.last_of([cls(one.filename, one.lineno or 0, one.line or "") for one in frames])


@dataclasses.dataclass(eq=False)
class Unsupported(Exception):
    """Raised within the module's call, with `what` it does. See `unsupported`."""

    what: str
    fix: str = ""


def unsupported(
    label: str, what: str, line: Line | None = None, fix: str = "", context: str = ""
) -> ValueError:
    """The error for a module that does `what`. `context` is further text to look for words in."""
    text = f"{line} {context}".lower()
    known = next((way for word, way in _WAYS_ROUND.items() if word in text), None)
    fix = known or fix or "Write that with torch.where or a mask, on tensors of a fixed shape."
    return ValueError(f"{label} {what}{f', at {line}' if line else ''}. {fix}")


def explained(label: str, error: Exception, shapes: Sequence[Sequence[int]]) -> Exception:
    """What to raise for an error from tracing a module on inputs of these shapes."""
    frames = traceback.extract_tb(error.__traceback__)
    line, context = Line.of(frames), " ".join(f"{one.name} {one.line}" for one in frames)
    if isinstance(error, Unsupported):
        return unsupported(label, error.what, line, error.fix, context)
    if isinstance(error, private_api.NEEDS_VALUES) or ".numpy()" in str(error):
        what = "takes a branch or a size from the values in a tensor"
        return unsupported(label, what, line, context=context)
    shown = listing(map(tuple, shapes))
    error.add_note(f"{label} was traced with tensors that have only shapes. Its inputs: {shown}.")
    if "more than 1 value per channel" in str(error):
        error.add_note("If that is an epoch's last batch, pass fit(..., drop_remainder=True).")
    own = None
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            own = TracebackType(own, frame, frame.f_lasti, number)
    return error.with_traceback(own)


def untranslated(given: object) -> NoReturn:
    raise TypeError(
        f"{name_of(given)} is PyTorch's, and only the module is translated to JAX. Pass a name, as "
        "in loss='crossentropy', or use adapters.losses, adapters.metrics and Optax's optimizers."
    )
