"""Two processes train into a bucket, and are killed again and again. Run as a script, it is one."""

import faulthandler
import hashlib
import itertools
import random
import sys
import threading
import time

import jax
import numpy as np
import optax
import pytest
from jax.experimental import multihost_utils

import adapters
from adapters._saving.stores import bucket as bucket_store
from adapters_tests.distributed import worker
from adapters_tests.distributed.test_processes import finish, pair
from adapters_tests.tools import leaves, points

X, Y = points(64)
EPOCHS = 8


def net(params, x, rng, training):
    hidden = jax.nn.relu(x @ params["in"])
    if training:
        hidden *= jax.random.bernoulli(rng, 0.8, hidden.shape)
    return hidden @ params["out"]


def make(**options):
    draw = np.random.default_rng(0).standard_normal
    params = {"in": draw((4, 256), "f4"), "out": draw((256, 3), "f4") / 16}
    return adapters.Model(net, "crossentropy", None, optax.adam(0.01), params=params, **options)


def bits(state, history):
    arrays = [*leaves(state), np.array(history)]
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def main(address, index, bucket, job):
    faulthandler.dump_traceback_later(240, exit=True)
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_enable_compilation_cache", False)
    worker.join(address, index)
    bucket_store.LEASE_SECONDS = 2.0
    for folder in [f"{bucket}/run", *[None] * (job == "compare")]:
        model, options = make(sharding="fsdp"), {"batch_size": 16, "epochs": EPOCHS, "verbose": 2}
        options |= {"checkpoint_dir": folder, "checkpoint_every": 3} if folder else {}
        history = model.fit(X[index::2], Y[index::2], **options).history["loss"]
        state = multihost_utils.process_allgather((model.params, model.opt_state), tiled=True)
        print("Bits:", bits(state, history), bits(state, []))


@pytest.mark.costly
def test_runs_that_are_killed_at_any_moment_end_with_the_bits_of_an_unbroken_one(bucket, s3):
    draw, resumed = random.Random(0), []
    # After so many uploads of a checkpoint's file, of which the last never arrives, or is awaited.
    for suffix, count, is_lost in [
        ("-1.safetensors", 1, True),
        ("adapters.safetensors", 3, True),
        ("-0.safetensors", 2, False),
        ("adapters.safetensors", 2, False),
    ]:
        seen, reached, killed = itertools.count(1), threading.Event(), threading.Event()

        def gate(request, at=(suffix, count, is_lost, seen, reached, killed)):
            suffix, count, is_lost, seen, reached, killed = at
            is_own = request.method == "PUT" and "checkpoint-" in request.path
            if is_own and request.path.endswith(suffix) and next(seen) == count:
                reached.set()
                if is_lost and killed.wait(60):
                    raise ConnectionResetError

        s3.gate = gate
        with pair(bucket, "train", __name__) as children:
            while not reached.wait(0.1):
                assert children[0].poll() is None, finish(children[0])[1]
            time.sleep(0 if is_lost else draw.uniform(0, 0.1))
            for child in draw.sample(children, 2):
                child.kill()
            resumed.append("Resuming" in finish(children[0])[1])
            killed.set()
    assert resumed == [False, False, True, True]

    with pair(bucket, "compare", __name__) as children:
        (code, output), (other_code, other_output) = map(finish, children)
    assert code == other_code == 0, output + other_output
    assert "Resuming" in output and "Warning" not in output
    ours, unbroken = (line.split()[1:] for line in output.splitlines() if line.startswith("Bits:"))
    assert ours == unbroken

    store = bucket_store.BucketPath(bucket, "run")
    one = make()
    one.load(str(max(path for path in store.iterdir() if path.name.startswith("check"))))
    assert bits((one.params, one.opt_state), []) == unbroken[1]
    assert len(store.objects()) == 1 + 3 * 3  # The lock, and an index and two files for each.


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), *sys.argv[3:])
