"""Two real processes, on 127.0.0.1: killed, resumed, terminated, resumed, and compared with one."""

import contextlib
import json
import signal
import socket

import numpy as np
import pytest

from adapters_tests.distributed.worker import (
    BY_CLASS,
    PARTS,
    TEXTS,
    X,
    Y,
    as_one_process,
    make,
    outputs,
)
from adapters_tests.text.sequences import model_of, one_at_a_time, start, tag
from adapters_tests.tools import assert_close, leaves, start_child, weights
from adapters_tests.workflow.test_whole import macro_f1


@contextlib.contextmanager
def pair(folder, job, module="adapters_tests.distributed.worker"):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with contextlib.ExitStack() as stack:
        children = []
        for index in range(2):
            child = start_child(module, address, index, folder, job)
            children.append(stack.enter_context(child))
            stack.callback(child.kill)
        yield children


def finish(child, seconds=300):
    output = child.communicate(timeout=seconds)[0]
    return child.returncode, output


def assert_they_ended_like_one(folder):
    assert len((folder / "log.csv").read_text().splitlines()) == 1 + 3

    one = make(freeze="half")
    history = one.fit(as_one_process(), class_weight=BY_CLASS, epochs=3, verbose=0).history
    results = [json.loads((folder / f"result-{i}.json").read_text()) for i in range(2)]
    for result, part in zip(results, PARTS, strict=True):
        assert_close(result["history"], history, 1e-4)
        assert result["evaluate"] == pytest.approx(one.evaluate(X, Y, verbose=0), abs=1e-4)
        assert_close(result["predict"], one.predict(X[part]).tolist(), 1e-4)
        assert result["split"][0] is None
        assert "no training row has the class 2" in result["split"][1]
        assert_close(result["joined"], [a.tolist() for a in outputs(X[part])])

    for sharding in ("fsdp", None):  # Saved on 2 x 4 devices, loaded on 4 and on 1.
        loaded = make(sharding=sharding, freeze="half")
        loaded.load(folder / "final")
        assert [leaf.tobytes().hex() for leaf in leaves(weights(loaded)[:2])] == results[0]["bits"]
        assert loaded.params["half"].dtype == "bfloat16"


def test_two_processes_end_like_one(tmp_path):
    with pair(tmp_path, "finish") as children:
        for code, output in map(finish, children):
            assert code == 0, output
    assert_they_ended_like_one(tmp_path)


def test_examples_of_different_lengths_in_each_process(tmp_path):
    with pair(tmp_path, "text") as children:
        for code, output in map(finish, children):
            assert code == 0, output
    params, together = start(), [a + b for a, b in zip(*TEXTS, strict=True)]
    for first in (0, 8, 16) * 2:
        x, y = (a[first : first + 8] + b[first : first + 8] for a, b in zip(*TEXTS, strict=True))
        params = one_at_a_time(tag, params, x, y, 16)[0]
    one = model_of(params=params)
    for index, (x, _) in enumerate(TEXTS):
        result = json.loads((tmp_path / f"result-{index}.json").read_text())
        assert_close(result["params"], {name: weight.tolist() for name, weight in params.items()})
        assert result["evaluate"] == pytest.approx(one.evaluate(*together, verbose=0), abs=1e-5)
        assert_close(result["predict"], [outputs.tolist() for outputs in one.predict(x)])
        guesses = np.concatenate(one.predict(together[0])).argmax(-1)
        assert result["whole"] == pytest.approx(macro_f1(np.concatenate(together[1]), guesses))
        ids = (list(range(len(x)))[first : first + 8] for first in range(0, len(x), 8))
        assert result["batches"] == [[own, len(own)] for own in ids]
        assert result["rows"] == [[], [19]][index]


@pytest.mark.costly
def test_two_processes_survive_a_kill_and_a_sigterm_and_end_like_one(tmp_path):
    tmp_path /= "lr=0.1 [é]"
    tmp_path.mkdir()
    with pair(tmp_path, "kill") as (first, second):
        code, output = finish(second)
        assert code == -signal.SIGKILL, output
        assert "compilation cache can hang" in output
        assert finish(first, 30)[0] != 0

    with pair(tmp_path, "terminate") as children:  # Sent to one, and agreed by both.
        (code, output), (other_code, other_output) = map(finish, children)
        assert code == other_code == -signal.SIGTERM, output + other_output
        assert "at epoch 2, batch 1" in output and "compilation cache" not in output

    with pair(tmp_path, "finish") as children:
        (code, output), (other_code, other_output) = map(finish, children)
        assert code == other_code == 0, output + other_output
        assert "at epoch 2, batch 4" in output and "Epoch 3/3" in output
        assert "Epoch" not in other_output and "Resuming" not in other_output
    assert_they_ended_like_one(tmp_path)


@pytest.mark.costly
def test_a_loader_that_fails_in_one_process_saves_the_run(tmp_path):
    with pair(tmp_path, "fail") as children:
        for code, output in map(finish, children):
            assert code == 1 and "a bad shard" in output and "The run is saved" in output, output

    loaded, one = make(freeze="half"), make(freeze="half")
    loaded.load(tmp_path / "run" / "checkpoint-000001")
    one.fit(as_one_process()[:2], verbose=0)
    assert loaded.step == 2
    assert_close(loaded.params, one.params, 1e-4)
