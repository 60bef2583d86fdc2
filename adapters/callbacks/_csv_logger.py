"""A row of figures for each epoch or each log, in a CSV file."""

import csv
import io
import os
from collections.abc import Iterable
from typing import IO, Any

from adapters._core.devices import is_first_process
from adapters._core.errors import listing, printable
from adapters._core.paths import unused_name
from adapters._saving import atomic
from adapters.callbacks._base import Callback, Logs, with_member_keys

_ABSENT = "NA"


class CSVLogger(Callback):
    """Write each epoch's figures to a CSV file.

    The columns are `epoch`, counted from 0, and the log keys in alphabetical order. A figure
    that an epoch lacks is `NA`. A resumed `fit` carries the file on, with each epoch once.
    Under `log_every` or `validate_every` there is a row for each log, and `step` for `epoch`.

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
        self.filename, self.separator, self.append = os.fspath(filename), separator, append
        self._file: IO[str] | None = None
        self._rows, self._index = 0, "epoch"  # The file's row count, and its first column.

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._close()
        self._rewinding = bool(self.params.get("resumed"))
        self._index = "step" if "log_every" in self.params else "epoch"
        if not is_first_process():
            return
        self._path = os.path.abspath(os.path.expanduser(self.filename))
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        keep = self.append or self._rewinding
        self._header, rows, whole = self._read() if keep else ([], [], True)
        self._rows = len(rows)
        self._keys: tuple[str, ...] | None = None
        self._open("a" if keep else "w")
        if not whole:
            self._rewrite(self._header, rows)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        # Not in set_state: a finished run that is run again must leave the file alone.
        if self._rewinding and self._file is not None:
            self._rewinding = False
            self._drop_rows_to_be_repeated(epoch)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if self._index == "epoch":
            self._add_row(epoch, with_member_keys(logs, self.params))

    def on_log(self, step: int, logs: Logs | None = None) -> None:
        self._add_row(step, with_member_keys(logs, self.params))

    _recording = (on_log,)

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._close()

    def get_state(self) -> dict[str, Any]:
        return {"rows": self._rows}

    def set_state(self, state: dict[str, Any]) -> None:
        self._rows = state["rows"]

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _add_row(self, index: int, logs: Logs) -> None:
        if self._file is None:
            return
        if tuple(logs) != self._keys:
            self._arrange(tuple(logs))
        self._write([[index, *(_cell(logs.get(key)) for key in self._key_of_column)]])
        self._rows += 1

    def _drop_rows_to_be_repeated(self, epoch: int) -> None:
        """Remove what the interrupted run wrote after its checkpoint."""
        header, rows, _ = self._read()
        if self._index == "step":
            stop, step = self._rows, self.model.step
            while stop < len(rows) and rows[stop][0].isdecimal() and int(rows[stop][0]) >= step:
                stop, step = stop + 1, int(rows[stop][0])
            kept = rows[: self._rows] + rows[stop:]
        elif self.append:  # Other runs' rows may stand before and after this one's.
            start = stop = self._rows
            while stop < len(rows) and rows[stop][0] == str(epoch + stop - start):
                stop += 1
            kept = rows[:start] + rows[stop:]
        else:
            kept = [row for row in rows if not (row[0].isdecimal() and int(row[0]) >= epoch)]
        self._rows = len(kept)
        if len(kept) < len(rows):
            self._rewrite(header, kept)

    def _arrange(self, keys: tuple[str, ...]) -> None:
        """Give each key its column, widening the file for keys that are new."""
        key_of: dict[str, Any] = {self._index: None}
        for key in sorted(keys, key=str):
            key_of[unused_name(_text(str(key)), key_of)] = key
        if not key_of.keys() <= set(self._header):
            header = [self._index, *sorted((key_of.keys() | set(self._header)) - {self._index})]
            if self._header and os.path.isfile(self._path):
                old, rows, _ = self._read()
                named = [dict(zip(old, row, strict=False)) for row in rows]
                self._rewrite(header, [[row.get(c, _ABSENT) for c in header] for row in named])
            else:
                self._write([header])
            self._header = header
        self._keys = keys
        self._key_of_column: list[Any] = [key_of.get(column) for column in self._header[1:]]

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

    def _open(self, mode: str) -> None:
        self._file = open(self._path, mode, encoding="utf-8", newline="")  # noqa: SIM115
        self._writer = csv.writer(self._file, delimiter=self.separator)

    def _write(self, rows: Iterable[list[Any]]) -> None:
        assert self._file is not None
        self._writer.writerows(rows)
        self._file.flush()

    def _rewrite(self, header: list[str], rows: list[list[str]]) -> None:
        """Replace the file in one move, so that a kill leaves the old rows or the new ones."""
        with atomic.staged(target := atomic.resolve(self._path)) as draft:
            with draft.open("w", encoding="utf-8", newline="") as file:
                lines = [header, *rows] if header else []
                csv.writer(file, delimiter=self.separator).writerows(lines)
            self._close()
            atomic.commit(draft, target)
        self._open("a")


def _cell(value: Any) -> Any:
    if type(value) is float:
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None:
        return _ABSENT
    return value if isinstance(value, int | float) else _text(str(value))


def _text(text: str) -> str:
    """Text that neither a terminal nor a spreadsheet takes for a command."""
    text = printable(text, keep="\n")
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
