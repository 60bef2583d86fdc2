"""A checkpoint holds exactly the names that docs/reference/file-format.md lists."""

import json
import re

import optax
import pandas as pd
import pytest
from safetensors import safe_open

import adapters
from adapters import callbacks
from adapters_tests.released.programs import FIXTURES
from adapters_tests.tools import ROOT, Crash, CrashAt, batches, points

X, _ = points(24)
PAGE = (ROOT / "docs" / "reference" / "file-format.md").read_text(encoding="utf-8")


def table(header):
    """The names in backticks, for each cell of each row of the page's table with this header."""
    [rows] = re.findall(rf"^\| {re.escape(header)} \|.*\n.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)
    return [[re.findall("`(.*?)`", c) for c in row.split("|")[1:]] for row in rows.splitlines()]


def listed(header):
    return {name for row in table(header) for name in row[0]}


class Resumable:
    """An iterator with a state of its own, as Grain's have."""

    def __init__(self):
        self.items, self.at = batches(X, X[:, 0], size=4), 0

    def __iter__(self):
        return self

    def __next__(self):
        self.at += 1
        return self.items[self.at % len(self.items)]

    def get_state(self):
        return bytes([self.at])


def newest(folder):
    """The array names and `meta` of the last checkpoint in a folder."""
    last = max(folder.glob("checkpoint-*"))
    with safe_open(last / "adapters.safetensors" if last.is_dir() else last, "numpy") as file:
        return file.keys(), json.loads(file.metadata()["adapters.manifest"])["meta"]


def checkpoint(folder, *data, **arguments):
    """The array names and `meta` of a checkpoint midway through a run that uses everything."""
    optimizer = optax.inject_hyperparams(optax.sgd)(0.01)
    module = adapters.lora(lambda params, x: (x @ params["w"])[:, 0], "w", rank=1)
    options = {"ema": 0.5, "accumulate_steps": 2, "precision": "float16"}
    model = adapters.Model(module, "mse", None, optimizer, params={"w": X[:4, :1]}, **options)
    hooks = [
        callbacks.EarlyStopping("loss", patience=9, restore_best_weights=True),
        callbacks.ReduceLROnPlateau("loss"),
        callbacks.ModelCheckpoint(folder / "model"),
        callbacks.CSVLogger(folder / "logs.csv"),
        callbacks.TensorBoard(folder / "events"),
        CrashAt(1, 3),
    ]
    saving = {"checkpoint_dir": folder / "run", "checkpoint_every": 3}
    with pytest.raises(Crash):
        model.fit(*data, epochs=2, verbose=0, callbacks=hooks, **saving, **arguments)
    return newest(folder / "run")


def ensemble_checkpoint(folder):
    def build(rate):
        sgd, params = optax.sgd(rate), {"w": X[0, :4]}
        return adapters.Model(lambda params, x: x @ params["w"], "mse", None, sgd, params=params)

    many = adapters.Ensemble(build, rate=[0.01, 0.02])
    many.fit(X, X[:, 0], verbose=0, checkpoint_dir=folder)
    return newest(folder)


def test_the_page_lists_every_name_of_a_checkpoint(tmp_path):
    sets = {"a": iter(batches(X, X[:, 0], size=4))}
    by_steps = {"validate_every": 4, "validation_data": sets, "validation_steps": 1}
    names, meta = checkpoint(tmp_path / "a", pd.DataFrame(X), X[:, 0], batch_size=4, **by_steps)
    _, streamed = checkpoint(tmp_path / "b", Resumable(), steps_per_epoch=6)
    run = meta["run"]["dict"]
    _, sharded = newest(FIXTURES / "v3-sharded-run")  # Writing it needs several devices.
    assert meta.keys() | sharded.keys() == listed("Key")
    assert meta["identity"].keys() == {"seed", "loss"}
    assert sharded["shards"].keys() == {"files", "shapes"}
    assert run.keys() == listed("Key of `run`")
    positions = [one["run"]["dict"]["position"][0]["dict"] for one in (meta, streamed)]
    positions.append(run["validation_position"][0]["dict"])
    for name in ("v3-py-dataset-run", "v3-loader-run"):  # These streams need other libraries.
        positions.append(newest(FIXTURES / name)[1]["run"]["dict"]["position"][0]["dict"])
    assert set().union(*positions) == listed("Key of a position")

    _, of_many = ensemble_checkpoint(tmp_path / "c")
    saved = of_many["run"]["dict"]["callbacks"]["dict"] | run["callbacks"]["dict"]
    states = {name: state["dict"] for name, [state] in saved.items()}
    states["History"] |= states["History"]["series"][0]["dict"]
    found = {name: set(state) for name, state in states.items() if state}
    assert found == {row[0][0]: set(row[1]) for row in table("Callback")}

    patterns = {re.sub("<.*?>", ".+", name) for name in listed("Name")}
    matched = [next(p for p in patterns if re.fullmatch(p, name)) for name in names]
    assert patterns - set(matched) == {"states/.+", "remainders/.+", "mean_weights/.+"}  # Not here.
