"""A row of metrics for each epoch or each log, in a CSV file."""

import contextlib
import csv
import io
import os
import shutil
import tempfile
from typing import IO, Any

from adapters._core.devices import is_first_process
from adapters._core.errors import address_of, listing, printable
from adapters._core.paths import unused_name
from adapters.callbacks._base import Callback, Logs, with_member_keys

_ABSENT = "NA"


class CSVLogger(Callback):
    """Write each epoch's metrics to a CSV file.

    The columns are `epoch`, counted from 0, and the log keys in alphabetical order. A value
    that an epoch lacks is `NA`. A resumed `fit` carries the file on, with each epoch once.
    Under `log_every` or `validate_every` there is a row for each log, and `step` for `epoch`.
    What callbacks add at the end of an epoch then has a row of its own.

    Args:
        filename: The file. Missing folders are made.
        separator: The character between cells.
        append: Whether a new `fit` adds to the file rather than replacing it.
    """

    def __init__(
        self, filename: str | os.PathLike[str], separator: str = ",", append: bool = False
    ) -> None:
        if not isinstance(separator, str) or len(separator) != 1 or separator in '"\r\n':
            raise ValueError(
                f"separator must be one character, such as ',' or '\\t', and not a quote or a "
                f"line break; got {separator!r}."
            )
        if address_of(filename):
            raise ValueError("CSVLogger appends to its file, as no bucket can. Pass a local path.")
        self.filename, self.separator, self.append = os.fspath(filename), separator, append
        self._file: IO[str] | None = None
        self._rows, self._index = 0, "epoch"  # The file's row count, and its first column.

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._rewinding = bool(self.params.get("resumed"))
        self._index = "step" if "log_every" in self.params else "epoch"
        if not is_first_process():
            return
        self._path = os.path.abspath(os.path.expanduser(self.filename))
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        keep = self.append or self._rewinding
        self._header, rows, whole = self._read() if keep else ([], [], True)
        self._rows = len(rows)
        self._open("a" if keep else "w")
        if not whole:
            self._rewrite(rows)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        # Not in set_state: a finished run that is run again must leave the file alone.
        if self._rewinding and self._file is not None:
            self._rewinding = False
            kept = self._before_checkpoint(rows := self._read()[1], epoch)
            self._rows = len(kept)
            if len(kept) < len(rows):
                self._rewrite(kept)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if self._index == "epoch":
            self._add_row(epoch, logs)

    def on_log(self, step: int, logs: Logs | None = None) -> None:
        self._add_row(step, logs)

    _on_added = on_log

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._close()

    def get_state(self) -> dict[str, Any]:
        return {"rows": self._rows}

    def set_state(self, state: dict[str, Any]) -> None:
        self._rows = state["rows"]

    def _add_row(self, index: int, logs: Logs | None) -> None:
        if self._file is None:
            return
        logs, row = with_member_keys(logs, self.params), {self._index: index}
        for key in sorted(logs, key=str):
            row[unused_name(_cell(str(key)), row)] = _cell(logs[key])
        if not row.keys() <= set(self._header):
            old, rows, _ = self._read()
            self._header = [self._index, *sorted({*row, *self._header} - {self._index})]
            if old:
                self._rewrite([self._in_order(dict(zip(old, one, strict=False))) for one in rows])
            else:
                self._write(self._file, [self._header])
        self._write(self._file, [self._in_order(row)])
        self._rows += 1

    def _in_order(self, row: dict[str, Any]) -> list[Any]:
        return [row.get(column, _ABSENT) for column in self._header]

    def _before_checkpoint(self, rows: list[list[str]], epoch: int) -> list[list[str]]:
        """The rows, without those that the interrupted run wrote after its checkpoint."""
        indices = [int(row[0]) if row[0].isdecimal() else -1 for row in rows]
        start = stop = self._rows  # Other runs' rows may stand before and after this one's.
        if self._index == "step":
            step = self.model.step
            while stop < len(rows) and indices[stop] >= step:
                stop, step = stop + 1, indices[stop]
        elif self.append:
            while stop < len(rows) and indices[stop] == epoch + stop - start:
                stop += 1
        else:
            return [row for row, index in zip(rows, indices, strict=True) if index < epoch]
        return rows[:start] + rows[stop:]

    def _read(self) -> tuple[list[str], list[list[str]], bool]:
        """The file's header and rows, and whether its last line was complete."""
        if not os.path.isfile(self._path):
            return [], [], True
        with open(self._path, encoding="utf-8-sig", newline="") as file:
            text = file.read()
        # A large confusion matrix is longer than the reader's default limit for a cell.
        limit = csv.field_size_limit(max(len(text), csv.field_size_limit()))
        try:
            reader = csv.reader(io.StringIO(text, newline=""), delimiter=self.separator)
            lines = [line for line in reader if line]
        finally:
            csv.field_size_limit(limit)
        whole = not text or text.endswith("\n")
        if not whole and self._rewinding and not self.append:
            lines = lines[:-1]  # Cut off by the interruption.
        if lines and lines[0][0] != self._index:
            raise ValueError(
                f"CSVLogger cannot add to {self.filename!r}: its first column should be "
                f"{self._index!r}, but with separator {self.separator!r} its columns are "
                f"{listing(lines[0], 5)}. Pass the separator that it was written with, or another "
                "filename."
            )
        return lines[0] if lines else [], lines[1:], whole

    def _rewrite(self, rows: list[list[str]]) -> None:
        """Replace the file in one move, so that a kill leaves the old rows or the new ones."""
        target = os.path.realpath(self._path)
        with tempfile.TemporaryDirectory(".tmp", ".csv-", os.path.dirname(target)) as folder:
            new = os.path.join(folder, "new")
            with open(new, "w", encoding="utf-8", newline="") as file:
                self._write(file, [self._header, *rows] if self._header else [])
                os.fsync(file.fileno())
            with contextlib.suppress(OSError):  # Some mounts have no permissions.
                old = os.stat(target)
                os.chmod(new, old.st_mode & ~0o070)  # Until it has the same group.
                if os.stat(new).st_gid != old.st_gid:
                    shutil.chown(new, group=old.st_gid)
                os.chmod(new, old.st_mode)
            self._close()
            os.replace(new, target)
        self._open("a")

    def _write(self, file: IO[str], rows: list[list[Any]]) -> None:
        csv.writer(file, delimiter=self.separator).writerows(rows)
        file.flush()

    def _open(self, mode: str) -> None:
        self._close()
        self._file = open(self._path, mode, encoding="utf-8", newline="")  # noqa: SIM115

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()


def _cell(value: Any) -> Any:
    """A number, or text that neither a terminal nor a spreadsheet takes for a command."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, int | float):
        return value
    text = _ABSENT if value is None else printable(str(value), keep="\n")
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
