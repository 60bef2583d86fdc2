import io
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from adapters.callbacks import _progress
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
    monkeypatch.setattr(_progress, "_drawn", 0)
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
    frame = "\rEpoch 1/3  ━━━━━━────── 2/4   2.0 steps/s    5.0s left  loss: 123.000"
    assert frame in output.text()
    assert output.screen() == "\n".join(LINES).replace("  (", "\n    (").split("\n")


@pytest.mark.parametrize("can_type", [False, True])
def test_a_notebook_has_a_bar_only_if_a_person_runs_it(run, monkeypatch, can_type):
    shell = SimpleNamespace(get_parent=lambda: {"content": {"allow_stdin": can_type}})
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "ipykernel.iostream", SimpleNamespace(OutStream=Output))
    output = run(Output(False), epochs=3)
    output.flush()
    assert output.screen() == LINES
    assert ("\r" in output.text()) == can_type


def test_short_epochs_fetch_nothing_and_an_unknown_length_is_counted(run):
    assert run(Output(True), epochs=100, step=0.001).updates == 0
    assert "\rEpoch 1/2  step 3        2.0 steps/s  loss" in run(Output(True), steps=None).text()


@pytest.mark.parametrize("by_member", [False, True])
@pytest.mark.parametrize("steps", [20000, None])
@pytest.mark.parametrize("columns", [60, 80, 120])
def test_the_figures_of_a_bar_hold_still(run, monkeypatch, columns, steps, by_member):
    output, now = run(Output(True), 0), [0.0]
    monkeypatch.setattr(_progress, "perf_counter", lambda: now[0])
    monkeypatch.setattr(_progress, "columns", lambda: columns - 1)
    progress = Progress(1, "train", 2, by_member)
    progress.start(0, steps)
    moments = [(1, 1.0), (9000, 1.1), (9001, 3.0), (9002, 500.0), (9003, 9e4), (9004, 9e6)]
    values = [12345.678, 0.5, -1.234e-12, np.nan, -3.0, 4.321e-5]
    for (done, now[0]), value in zip(moments, values, strict=True):
        own = np.array([value, 2 * value]) if by_member else value
        logs = {"loss": own, "accuracy": own, "f1": own}
        progress.log(done, logs | ({"val_loss": own} if done > 1 else {}))
        progress.update(done, logs)
    frames = [part for part in output.text().split("\r") if part.startswith("Epoch")][1:]
    places = {tuple(map(frame.find, [*logs, "val_loss"])) for frame in frames}
    assert len(frames) == 6 and len(places) == 1
    assert len({frame.find("left") for frame in frames[1:]}) == 1
    assert max(map(len, frames)) < columns
    assert "loss: 12345.7" in frames[0] and "loss: 4.32e-5" in frames[-1]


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
    assert max(_progress.width(part) for part in text.split("\r") if "\n" not in part) < 80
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
