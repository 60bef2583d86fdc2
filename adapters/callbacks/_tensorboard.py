"""Event files for TensorBoard."""

import os
import time
from typing import Any

import jax
import numpy as np

from adapters._core.devices import is_first_process
from adapters._core.errors import check_count, import_extra, printable
from adapters._core.paths import by_path
from adapters._core.trees import is_float
from adapters.callbacks._base import Callback, Logs, scalars, with_member_keys

_FLUSH_SECONDS = 1.0


class TensorBoard(Callback):
    """Write the metrics as TensorBoard events. Needs the `tensorboard` extra, not TensorFlow.

    The runs `train` and `validation` under `log_dir` get `epoch_<key>` for each metric that is
    one number, against the epoch's index. Each log by step goes to the run `batches`, as
    `batch_<key>` against `model.step`.

    Args:
        log_dir: The folder to point TensorBoard at.
        histogram_freq: Every this many epochs, write a histogram of each parameter; 0 for never.
        write_steps_per_second: Whether to write each epoch's pace, validation included.
        update_freq: "epoch"; or "batch" or a number of batches, to write the metrics of every so
            many to the run `batches`, whatever `log_every` is.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] = "logs",
        histogram_freq: int = 0,
        *,
        write_steps_per_second: bool = False,
        update_freq: str | int = "epoch",
    ) -> None:
        import_extra("tensorboardX", "tensorboard", "The TensorBoard callback")
        self.log_dir = os.fspath(log_dir)
        self.histogram_freq = check_count("histogram_freq", histogram_freq, 0)
        self.write_steps_per_second, self.update_freq = write_steps_per_second, update_freq
        if update_freq == "batch":
            self._period = 1
        elif update_freq != "epoch":
            self._period = check_count('update_freq, unless it is "epoch" or "batch",', update_freq)
        self._runs: dict[str, _Run] = {}

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._close()
        if is_first_process():
            self._run("train")  # A folder that cannot be written fails before the first epoch.

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        if self.write_steps_per_second:
            self._began = int(self.model.step), time.perf_counter()

    def on_log(self, step: int, logs: Logs | None = None) -> None:
        wanted = "val_" if self._period else ""  # Training metrics then come by update_freq.
        self._on_period(step, {k: v for k, v in (logs or {}).items() if k.startswith(wanted)})

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        logs = with_member_keys(logs, self.params)
        validation = {k.removeprefix("val_"): logs.pop(k) for k in [*logs] if k.startswith("val_")}
        if self.write_steps_per_second:
            step, since = self._began
            logs["steps_per_second"] = (int(self.model.step) - step) / (time.perf_counter() - since)
        values = _scalars("epoch", logs)
        if self.histogram_freq and epoch % self.histogram_freq == 0:
            is_ensemble, model = "members" in self.params, self.model
            values += _histograms([one.params for one in model] if is_ensemble else model.params)
        self._write("train", epoch, values)
        self._write("validation", epoch, _scalars("epoch", validation))

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._close()

    def get_state(self) -> dict[str, Any]:
        for run in self._runs.values():  # A resumed run does not write these events again.
            run.flush()
        return {}

    def _on_period(self, step: int, logs: Logs) -> None:
        self._write("batches", step, _scalars("batch", with_member_keys(logs, self.params)))

    def _close(self) -> None:
        while self._runs:
            self._runs.popitem()[1].writer.close()

    def _write(self, name: str, step: int, values: list[Any]) -> None:
        if values and is_first_process():
            self._run(name).write(step, values)

    def _run(self, name: str) -> "_Run":
        if name not in self._runs:
            folder = os.path.join(os.path.expanduser(self.log_dir), name)
            self._runs[name] = _Run(folder, bool(self.params.get("resumed")))
        return self._runs[name]


class _Run:
    """One event file. It is written directly, since a `SummaryWriter` would start threads."""

    def __init__(self, folder: str, resumed: bool) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.record_writer import directory_check

        if folder.startswith("az:"):  # It would become a local folder of that name.
            raise ValueError("TensorBoard cannot write to Azure. Pass a local log_dir.")
        directory_check(folder)
        # A start mark hides earlier events from its step on, which is right for a resumed run.
        # Readers skip the first mark in a folder, so the first run there leaves one too.
        self._mark = resumed or not (os.path.isdir(folder) and os.listdir(folder))
        # Files are read in the order of their names, which otherwise change once a second.
        self.writer = EventsWriter(os.path.join(folder, "events"), f".{time.time_ns()}")
        self._next_flush = 0.0

    def write(self, step: int, values: list[Any]) -> None:
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        when = {"wall_time": time.time(), "step": step}
        if self._mark:
            self._mark = False
            self.writer.write_event(Event(**when, session_log={"status": SessionLog.START}))
        self.writer.write_event(Event(**when, summary={"value": values}))
        if time.monotonic() >= self._next_flush:
            self.flush()

    def flush(self) -> None:
        self.writer.flush()
        self._next_flush = time.monotonic() + _FLUSH_SECONDS


def _scalars(prefix: str, logs: Logs) -> list[Any]:
    tagged = {printable(f"{prefix}_{key}"): one for key, one in scalars(logs).items()}
    return [{"tag": tag, "simple_value": one} for tag, one in tagged.items()]


def _histograms(params: Any) -> list[Any]:
    from jax.experimental.multihost_utils import process_allgather
    from tensorboardX.summary import make_histogram

    values = []
    for path, leaf in by_path(params).items():
        if not is_float(leaf):
            continue
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            leaf = process_allgather(leaf, tiled=True)  # Every process must take part.
        numbers = np.asarray(leaf).astype(np.float64)
        numbers = numbers[np.isfinite(numbers)]
        if numbers.size:
            values.append(
                {"tag": printable(path or "params"), "histo": make_histogram(numbers, 30)}
            )
    return values
