"""Real kills and real refusals. Run as a script, which forks before JAX has started a thread."""

import json
import os
import resource
import signal
import sys
import time
from pathlib import Path

import numpy as np
import safetensors.numpy

from adapters.callbacks import LambdaCallback
from adapters_tests.storage.helpers import holding, train


def save(path, step):
    holding([np.full(250_000, step, np.float32)] * 4).save(path)


def whole_step(path):
    arrays = safetensors.numpy.load_file(path)
    [step] = np.unique([arrays[f"params/{i}"] for i in range(4)])
    return float(step)


def fork(work):
    """Start a child, and return its id with the first value that it reports."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            work(lambda value: os.write(writer, json.dumps(value).encode() + b"\n"))
        except Exception as error:
            os.write(writer, json.dumps(f"{type(error).__name__}: {error}").encode() + b"\n")
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        return child, json.loads(pipe.readline())


def kill(child):
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)


def kills(folder):
    def keep_saving(report):
        for step in range(10**6):
            save(folder / "model", step)
            if step == 0:
                report("saving")

    steps = []
    for delay in np.random.default_rng(0).uniform(0, 0.03, 20):
        child, status = fork(keep_saving)
        time.sleep(delay)
        kill(child)
        assert status == "saving", status
        steps.append(whole_step(folder / "model"))
    for path in folder.rglob("*"):
        os.utime(path, (time.time() - 25 * 3600,) * 2)
    kill(fork(lambda report: report(save(folder / "model", 0)))[0])
    return {"steps": steps, "a day later": os.listdir(folder)}


def refusal(folder, restrict):
    def attempt(report):
        os.chdir(folder)
        save("model", 1)
        restrict()
        save("model", 2)
        report("no error")

    child, error = fork(attempt)
    kill(child)
    folder.chmod(0o755)
    return {"error": error, "step": whole_step(folder / "model"), "files": os.listdir(folder)}


def no_room():
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, 2_000_000))


def read_only():
    os.chmod(".", 0o555)
    if os.geteuid() == 0:
        os.setuid(65534)


def lock(folder):
    def hold(report):
        def start_loader(logs):
            loader, _ = fork(lambda report: (report(None), time.sleep(120)))
            report(loader)
            time.sleep(120)

        train(folder, 1, LambdaCallback(on_train_begin=start_loader))

    def enter(report):
        train(folder, 1)
        report("entered")

    def attempt():
        child, outcome = fork(enter)
        kill(child)
        return outcome

    holder, loader = fork(hold)
    try:
        held = attempt()
        kill(holder)
        return {"held": held, "after": attempt()}
    finally:
        os.kill(loader, signal.SIGKILL)


if __name__ == "__main__":
    trials = {
        "kills": kills,
        "no_room": lambda folder: refusal(folder, no_room),
        "read_only": lambda folder: refusal(folder, read_only),
        "lock": lock,
    }
    results = {}
    for name, trial in trials.items():
        folder = Path(sys.argv[1], name)
        folder.mkdir()
        folder.chmod(0o755)
        results[name] = trial(folder)
    print(json.dumps(results))
