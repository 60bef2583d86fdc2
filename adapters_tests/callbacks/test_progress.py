"""What `fit` and `predict` print, on a clock that moves only at the end of a batch."""

import contextlib
import io
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from adapters.callbacks import EarlyStopping, LambdaCallback
from adapters_tests.tools import Crash, CrashAt, linear

X = np.full((4, 4), 2, "float32")
LINES = [
    "Epoch 1/3  4 steps  2.0s  2.0 steps/s  loss: 2.0000  val_loss: 1.000e-05",
    "Epoch 2/3  4 steps  2.0s  2.0 steps/s  loss: 2.0000  val_loss: 1.000e-05  (2.0s left)",
    "Epoch 3/3  4 steps  2.0s  2.0 steps/s  loss: 2.0000  val_loss: 1.000e-05",
    "",
]
FOLDED = "\n".join(LINES).replace("  (", "\n    (").split("\n")
VALIDATED = {"epochs": 3, "validation_data": np.full((1, 4), 1e-5, "float32")}


class Output(io.TextIOWrapper):
    def __init__(self, terminal, encoding="utf-8"):
        super().__init__(io.BytesIO(), encoding=encoding, newline="")
        self.isatty = lambda: terminal

    def text(self):
        self.flush()
        return self.buffer.getvalue().decode(self.encoding)


def screen(text):
    """The lines as a terminal shows them, once carriage returns have had their effect."""
    lines = []
    for line in text.split("\n"):
        shown = ""
        for part in line.split("\r"):
            shown = part + shown[len(part) :]
        lines.append(shown.rstrip())
    return lines


def frames(text):
    """Each drawing of a bar, without its graphic."""
    drawn = (part for part in text.split("\r") if "%|" in part or "  step " in part)
    return [re.sub(r" +\d+%\|.*\|", "", part).rstrip() for part in drawn]


@pytest.fixture
def run(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    monkeypatch.setenv("TERM", "xterm")

    def run(output, method="fit", x=X, step=0.5, logs=None, callbacks=(), **options):
        def tick(batch, logs):
            now[0] += step

        model = linear(lambda x, y_pred: (x[:, 0] + 0 * y_pred, logs or {}))
        clock = LambdaCallback(on_train_batch_end=tick, on_predict_batch_end=tick)
        options = {"verbose": "auto"} | ({"batch_size": 1} if x is X else {}) | options
        with contextlib.redirect_stdout(output):
            getattr(model, method)(x, callbacks=[clock, *callbacks], **options)
        return output.text() if isinstance(output, Output) else None

    return run


@pytest.mark.parametrize(("terminal", "verbose"), [(False, "auto"), (False, True), (True, 2)])
def test_a_log_has_one_plain_line_an_epoch(run, terminal, verbose):
    assert run(Output(terminal), verbose=verbose, **VALIDATED) == "\n".join(LINES)


def test_a_terminal_shows_a_bar_and_keeps_the_same_lines(run):
    text = run(Output(True), **VALIDATED)
    assert "Epoch 1/3 2/4, 5.0s left, loss: 2.0000, 2.0 steps/s" in frames(text)
    assert "Validate 0/1" in frames(text)
    assert screen(text) == FOLDED
    assert "\x1b" not in text


@pytest.mark.parametrize(("columns", "room"), [(0, 79), (64, 63), (120, 119)])
def test_a_bar_fits_a_real_terminal_and_cuts_no_number(run, columns, room):
    termios = pytest.importorskip("termios")
    main, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24 if columns else 0, columns))

    def read():
        parts = []
        with open(main, "rb", 0) as file, contextlib.suppress(OSError):  # Linux ends with EIO.
            parts.extend(iter(lambda: file.read(4096), b""))
        return b"".join(parts).decode()

    with ThreadPoolExecutor(1) as pool:
        text = pool.submit(read)
        with open(terminal, "w", encoding="utf-8") as output:
            run(output, logs={"first": 1e-5, "second": 1e-5, "third": 1e-5})
    assert max(map(len, re.split("[\r\n]", text.result()))) == room
    assert frames(text.result())[-1].endswith(("loss: 2.0000", "e-05"))
    assert " ".join(screen(text.result())).split().count("1.000e-05") == 3


@pytest.mark.parametrize("can_type", [False, True])
def test_a_notebook_has_a_bar_only_if_a_person_runs_it(run, monkeypatch, can_type):
    shell = SimpleNamespace(get_parent=lambda: {"content": {"allow_stdin": can_type}})
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "ipykernel.iostream", SimpleNamespace(OutStream=Output))
    text = run(Output(False), **VALIDATED)
    assert screen(text) == LINES
    assert ("\r" in text) == can_type


def test_short_epochs_draw_no_bar_and_an_unknown_length_is_counted(run):
    assert set(frames(run(Output(True), epochs=20, step=0.001))) == {"Epoch 1/20 0/4"}
    stream = (row[None] for row in X)
    assert "Epoch 1/1  step 3, loss: 2.0000, 2.0 steps/s" in frames(run(Output(True), x=stream))


def test_what_stays_silent(run):
    assert run(Output(True), verbose=0) == run(Output(True), verbose=False) == ""
    assert run(Output(True), "predict", step=0.2) == ""
    assert run(Output(False), "predict", step=9) == ""
    assert screen(run(Output(True), "predict"))[0].startswith("Predict  4 steps  2.0s")
    assert run(Output(False), "predict", verbose=1, step=0.001).startswith("Predict")


def test_only_the_first_process_prints(run, monkeypatch):
    monkeypatch.setattr("jax.process_index", lambda: 1)
    assert run(Output(True)) == ""


def test_names_stay_text(run):
    text = run(Output(True), logs={"{n}\x1b[2J\n": 1.0})
    assert any(r"{n}\x1b[2J\n: 1.0000" in frame for frame in frames(text))
    assert r"{n}\x1b[2J\n: 1.0000" in screen(text)[0]
    assert "\x1b" not in text and "[2J\n" not in text
    plain = run(Output(True, "ascii"), logs={"損": 2.0})
    assert "###" in plain and r"\u640d: 2.0000" in plain


def test_wide_characters_do_not_wrap_the_bar(run):
    drawn = [part for part in run(Output(True), logs={"損失": 2.0}).split("\r") if "%|" in part]
    assert any("損失" in part for part in drawn)
    assert max(len(part) + 2 * ("損失" in part) for part in drawn) < 80


def test_a_message_or_an_exception_leaves_no_piece_of_the_bar(run, tmp_path):
    options = {"checkpoint_dir": tmp_path, "max_steps": 20, "log_every": 4}
    with pytest.raises(Crash):
        run(output := Output(True), callbacks=[CrashAt(0, 2)], **options)
    assert screen(output.text()) == [""]
    text = run(Output(True), callbacks=[EarlyStopping("loss", verbose=1)], **options)
    assert "Train 2/20" in frames(text)
    words = [line.split()[:1] for line in screen(text)]
    assert words == [["Resuming"], ["Step"], ["Step"], ["Stopped"], []]


@pytest.mark.costly
def test_tqdm_is_imported_only_for_a_bar_and_leaves_the_process_as_it_was():
    code = """
import multiprocessing, sys, threading, numpy, adapters
model, x = adapters.Model(lambda x: x), numpy.ones((2, 1))
model.predict(x, verbose=1)
assert "tqdm" not in sys.modules
sys.stdout.isatty, threads = lambda: True, threading.active_count()
model.predict(x, verbose=1)
assert "tqdm" in sys.modules and threading.active_count() == threads
multiprocessing.set_start_method("spawn")
"""
    env = os.environ | {"TERM": "xterm"}
    subprocess.run([sys.executable, "-c", code], env=env, check=True, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize("verbose", [3, "yes"])
def test_verbose_is_checked(verbose):
    with pytest.raises(ValueError, match="verbose="):
        linear().fit(X, X[:, 0], verbose=verbose)
