"""The checks that run before a program's first step, and which of them are done."""

import weakref

from adapters._data.source import Source
from adapters._runtime.data_checks import check_predictions
from adapters._runtime.label_checks import LabelChecks
from adapters._runtime.live_state import LiveState
from adapters._runtime.mode_checks import ModeChecks
from adapters._runtime.precision_checks import PrecisionChecks
from adapters._runtime.programs import Program, TestProgram
from adapters._runtime.traced import Settings
from adapters._runtime.training import TrainProgram
from adapters._step.preprocess import Preprocess


class Checks:
    """The checks of one model."""

    def __init__(
        self, precision: str | None, preprocess: Preprocess | None, processes: int
    ) -> None:
        self._precision, self._preprocess = PrecisionChecks(precision, processes), preprocess
        self._labels = weakref.WeakKeyDictionary[Program, LabelChecks]()
        self._alone = processes == 1
        self.modes = ModeChecks(preprocess)
        self.start_again()

    def start_again(self) -> None:
        """Check predictions again, as new losses or metrics require."""
        self._predictions_seen = False

    def labels(self, program: TrainProgram | TestProgram, settings: Settings) -> LabelChecks:
        if program not in self._labels:
            self._labels[program] = LabelChecks(program, self._preprocess, settings)
        return self._labels[program]

    def data(self, program: Program, settings: Settings, state: LiveState, source: Source) -> None:
        """Check that the labels, the predictions and the inputs suit the step."""
        if isinstance(program, TrainProgram | TestProgram):
            self.labels(program, settings).before(source)
            if self._alone and not self._predictions_seen:
                check_predictions(program, settings, state, source.sample)
                self._predictions_seen = True
        self._precision.check(program, state, source.sample)
