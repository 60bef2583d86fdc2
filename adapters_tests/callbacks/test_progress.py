import io
import sys

import numpy as np
import pytest

from adapters.callbacks import _console, _progress
from adapters.callbacks._progress import Progress


class Output(io.TextIOWrapper):
    def __init__(self, terminal, encoding="utf-8"):
        super().__init__(io.BytesIO(), encoding=encoding, newline="")
        self.isatty = lambda: terminal

    def text(self):
        return self.buffer.getvalue().decode(self.encoding)

    def screen(self):
        """The lines as a terminal shows them, once carriage returns have had their effect."""
        lines = []
        for line in self.text().split("\n"):
            shown = ""
            for part in line.split("\r"):
                shown = part + shown[len(part) :]
            lines.append(shown.rstrip())
        return lines


@pytest.fixture
def run(monkeypatch):
    """Shows passes of 4 steps on a clock that the test drives."""
    now = [0.0]
    monkeypatch.setattr(_progress, "perf_counter", lambda: now[0])
    monkeypatch.setattr(_console, "_drawn", 0)
    monkeypatch.setenv("TERM", "xterm")

    def run(output, verbose="auto", kind="train", epochs=2, step=0.5, steps=4, logs=None):
        monkeypatch.setattr(sys, "stdout", output)
        progress, output.updates = Progress(verbose, kind, epochs), 0
        for epoch in range(epochs) if kind == "train" else [None]:
            progress.start(epoch, steps)
            for done in range(1, 5):
                now[0] += step
                if progress.due():
                    output.updates += 1
                    progress.update(done, logs or {"loss": 123.0})
            progress.finish(4, logs or {"loss": 2.0, "val_loss": 1e-5, "matrix": np.eye(2)})
        progress.close()
        return output

    return run


LINES = [
    "Epoch 1/3  4 steps  2.0s  2.0 steps/s  loss: 2.0000  val_loss: 1.000e-05",
    "Epoch 2/3  4 steps  2.0s  2.0 steps/s  loss: 2.0000  val_loss: 1.000e-05  (2.0s left)",
    "Epoch 3/3  4 steps  2.0s  2.0 steps/s  loss: 2.0000  val_loss: 1.000e-05",
    "",
]


@pytest.mark.parametrize(("terminal", "verbose"), [(False, "auto"), (False, True), (True, 2)])
def test_a_log_has_one_plain_line_an_epoch(run, terminal, verbose):
    output = run(Output(terminal), verbose, epochs=3)
    assert output.text() == "\n".join(LINES)
    assert output.updates == 0


def test_a_terminal_shows_a_bar_and_keeps_the_same_lines(run):
    output = run(Output(True), epochs=3)
    assert "\rEpoch 1/3  ━━━━━━────── 2/4  2.0 steps/s  5.0s left  loss: 123.0000" in output.text()
    assert output.screen() == "\n".join(LINES).replace("  (", "\n    (").split("\n")


def test_short_epochs_fetch_nothing_and_an_unknown_length_is_counted(run):
    assert run(Output(True), epochs=100, step=0.001).updates == 0
    assert "\rEpoch 1/2  step 3  2.0 steps/s  loss" in run(Output(True), steps=None).text()


def test_what_stays_silent(run, monkeypatch):
    assert run(Output(True), 0).text() == run(Output(True), False).text() == ""
    assert run(Output(True), kind="predict", step=0.2).text() == ""
    assert run(Output(False), kind="predict", step=9).text() == ""
    assert run(Output(True), kind="predict").screen()[0].startswith("Predict  4 steps  2.0s")
    assert run(Output(False), 1, kind="predict", step=0.001).text().startswith("Predict")
    monkeypatch.setattr("jax.process_index", lambda: 1)
    assert run(Output(True)).text() == ""


def test_names_stay_text_and_the_bar_never_wraps(run):
    logs = {"[bold]\x1b[2J\n": 1.0, "損失" * 9: 2.0}
    text = run(Output(True), logs=logs).text()
    assert r"[bold]\x1b[2J\n: 1.0000" in text
    assert "\x1b" not in text and "[2J\n" not in text
    assert max(_console.width(part) for part in text.split("\r") if "\n" not in part) < 80
    plain = run(Output(True, "ascii"), logs=logs).text()
    assert "======......" in plain and r"\u640d" in plain


def test_a_note_or_an_exception_leaves_no_piece_of_the_bar(run):
    output, progress = run(Output(True), 0), Progress(1, "train", 2)
    progress.start(0, 400, done=100)
    progress.note("Resuming")
    progress.update(101, {})
    progress.close()
    assert "101/400" in output.text()
    assert output.screen() == ["Resuming", ""]


@pytest.mark.parametrize("verbose", [3, "yes", None])
def test_verbose_is_checked(verbose):
    with pytest.raises(ValueError, match="verbose="):
        Progress(verbose, "train", 1)
