"""Saves and checkpoints in a bucket, on a real S3 server."""

import contextlib
import itertools
import os
import pickle
import socket
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import obstore.store
import orbax.checkpoint
import pytest
import safetensors.numpy

import adapters
from adapters._saving.stores import bucket as bucket_store
from adapters.callbacks import CSVLogger, LambdaCallback, ModelCheckpoint
from adapters_tests.distributed.test_sharded_storage import W, sharded_model
from adapters_tests.released.programs import FIXTURES, sharded_run
from adapters_tests.s3 import KEY, SECRET, TOKEN, refusal
from adapters_tests.storage.helpers import ODD_NAME, X, assert_same, holding, loaded, train
from adapters_tests.tools import assert_close, classifier, linear, points, same_bits, weights
from adapters_tests.zoo import function

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def client(address):
    return obstore.store.from_url(address, client_options={"allow_http": True})


def objects(address):
    store = client(address)
    return {o["path"]: bytes(store.get(o["path"]).bytes()) for o in store.list().collect()}


def upload(folder, address):
    for path in filter(Path.is_file, folder.rglob("*")):
        client(address).put(str(path.relative_to(folder)), path)


def download(address, folder):
    for key, data in objects(address).items():
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / key).write_bytes(data)


def checkpoints(address):
    return sorted({key.partition("/")[0] for key in objects(address) if key.startswith("check")})


def with_weight(value, split=False):
    model = holding({"w": W + value}, sharding="fsdp" if split else None)
    model.init(X)
    return model


def value_at(path):
    return round(float((loaded(path, {"w": W})["w"] - W).mean()))


@contextlib.contextmanager
def gated(s3, gate):
    s3.gate = gate
    yield
    s3.gate = lambda request: None


def denying(method, part=""):
    def gate(request):
        if request.method == method and part in request.path:
            return refusal(403, "AccessDenied")

    return gate


@pytest.fixture
def no_disk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    yield
    assert os.listdir(tmp_path) == []


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(bucket_store, "LEASE_SECONDS", 3.0)


@pytest.mark.parametrize("sharding", [None, "fsdp"])
def test_each_call_takes_an_address_and_needs_no_disk(bucket, no_disk, sharding):
    (x, y), path = points(16), f"{bucket}/{ODD_NAME}/model.safetensors"
    model, whole, part = (classifier(function, sharding=s) for s in (sharding, None, None))
    model.fit(x, y, verbose=0)
    model.save(path, metadata={"classes": ["a", "b"]})
    whole.load(path)
    assert same_bits((weights(whole), whole.opt_state), (weights(model), model.opt_state))
    part.load_weights(f"{bucket}/{ODD_NAME}")
    assert same_bits(part.params, model.params)
    assert adapters.describe(path)["metadata"] == {"classes": ["a", "b"]}
    model.export(f"{bucket}/served/model.jax")
    served = jax.export.deserialize(bytearray(objects(f"{bucket}/served")["model.jax"]))
    assert_close(served.call(x), model.predict(x))


def test_a_large_file_is_the_same_in_a_bucket_as_on_a_disk(bucket, tmp_path):
    params = {"w": np.random.default_rng(0).random(5_000_001, np.float32), "b": W}
    for path in (f"{bucket}/model", tmp_path / "model"):
        holding(params).save(path)
    assert objects(bucket) == {"model": (tmp_path / "model").read_bytes()}
    assert_same(loaded(f"{bucket}/model", params), params)


def test_a_sharded_run_moves_between_a_disk_and_a_bucket(bucket, tmp_path):
    train(tmp_path / "first", 1, model=sharded_model())
    upload(tmp_path / "first", bucket)
    assert train(bucket, 2, model=sharded_model()) == [1]
    download(bucket, tmp_path / "second")
    assert train(tmp_path / "second", 3, model=(moved := sharded_model())) == [2]
    train(None, 3, model=(unbroken := sharded_model()))
    assert same_bits(moved.params, unbroken.params)


def test_a_sharded_run_of_version_2_resumes_from_a_bucket(bucket):
    upload(FIXTURES / "v2-sharded-run", bucket)
    steps = []
    note = LambdaCallback(on_train_batch_begin=lambda batch, logs: steps.append(batch))
    ([resumed], _), ([unbroken], _) = sharded_run(note, checkpoint_dir=bucket), sharded_run()
    assert steps == [2]
    assert_close(resumed.params, unbroken.params)


def test_other_tools_weights_load_from_a_bucket(bucket, tmp_path):
    for name in ("hub", "numpy"):
        (tmp_path / name).mkdir()
    safetensors.numpy.save_file({"w": W + 1}, tmp_path / "hub" / "part-1.safetensors")
    index = '{"weight_map": {"w": "part-1.safetensors"}}'
    (tmp_path / "hub" / "model.safetensors.index.json").write_text(index)
    np.savez(tmp_path / "numpy" / "weights.npz", w=W + 1)
    orbax.checkpoint.PyTreeCheckpointer().save(tmp_path / "orbax" / "7", {"w": W + 1})
    upload(tmp_path, bucket)
    for name in ("hub", "numpy", "orbax"):
        assert_same(loaded(f"{bucket}/{name}", {"w": W}, "load_weights"), {"w": W + 1})


def test_a_run_resumes_with_its_history_and_its_best_files(bucket, no_disk):
    def run(epochs, folder=None):
        model = classifier(function, freeze="*bias*")
        keep = ModelCheckpoint(f"{folder}/best/{{epoch:02d}}.safetensors", "loss", keep=2)
        options = {"checkpoint_dir": folder, "callbacks": [keep]} if folder else {}
        history = model.fit(*points(8), epochs=epochs, verbose=0, **options).history
        return model, history, keep

    run(33, bucket)
    (model, history, keep), (unbroken, expected, _) = run(35, bucket), run(35)
    assert same_bits((weights(model), history), (weights(unbroken), expected))
    best = np.argsort(expected["loss"])[:2] + 1
    assert set(objects(f"{bucket}/best")) == {f"{epoch:02d}.safetensors" for epoch in best}
    assert keep.best_path == f"{bucket}/best/{best[0]:02d}.safetensors"
    assert checkpoints(bucket) == [f"checkpoint-0000{n}.safetensors" for n in (33, 34, 35)]
    assert adapters.describe(bucket)["step"] == 35
    assert b"BucketPath" not in pickle.dumps(model)


def test_pathlib_s_spelling_of_an_address_is_no_local_folder(bucket, no_disk):
    train(Path(bucket) / "run", 1)
    assert checkpoints(f"{bucket}/run") == ["checkpoint-000001.safetensors"]
    with pytest.raises(ValueError, match="local path"):
        CSVLogger(f"{bucket}/log.csv")


def test_a_listing_of_over_a_thousand_objects(bucket):
    train(bucket, 2)
    store = client(bucket)
    with ThreadPoolExecutor(4) as pool:  # They sort before the checkpoints.
        list(pool.map(lambda n: store.put(f"batch-{n}.txt", b""), range(1005)))
    assert train(bucket, 4) == [2, 3]
    assert len(store.list().collect()) == 1005 + 3 + 1


@pytest.mark.parametrize("kinds", list(itertools.product([False, True], repeat=2)))
def test_a_stop_at_any_request_leaves_the_old_save_or_the_new(bucket, s3, kinds):
    old, new, found = with_weight(1, kinds[0]), with_weight(2, kinds[1]), []
    for allowed in itertools.count():
        path, changes = f"{bucket}/{allowed}/model", itertools.count()
        old.save(path)

        def gate(request, allowed=allowed, changes=changes):
            if request.method not in ("GET", "HEAD") and next(changes) >= allowed:
                return refusal(403, "AccessDenied")

        with gated(s3, gate), contextlib.suppress(PermissionError):
            new.save(path)
        found.append(value_at(path))
        if next(changes) <= allowed:
            break
        old.save(path)
        assert value_at(path) == 1
    assert found == sorted(found) and {*found} == {1, 2}
    assert len(objects(f"{bucket}/{allowed}")) == 1 + kinds[1]


def test_a_failed_part_of_a_large_upload_leaves_the_old_file(bucket, s3):
    with_weight(1).save(f"{bucket}/model")
    gate = lambda r: refusal(403, "No") if r.args.get("partNumber") == "2" else None  # noqa: E731
    with gated(s3, gate), pytest.raises(PermissionError, match="Earlier saves are unchanged"):
        holding({"w": np.ones(5_000_000, np.float32)}).save(f"{bucket}/model")
    assert value_at(f"{bucket}/model") == 1


def test_saves_that_overlap_leave_each_other_s_shards(bucket, s3):
    path, others = f"{bucket}/model", [with_weight(2, True), with_weight(3, True)]

    def gate(request):
        if request.method == "PUT" and request.path.endswith("adapters.safetensors"):
            s3.gate = lambda request: None
            for other in others:
                other.save(path)

    with gated(s3, gate):
        with_weight(1, True).save(path)
    assert value_at(path) == 1


def test_what_is_not_ours_is_never_replaced(bucket):
    client(bucket).put("photos/cat.png", b"cat")
    client(bucket).put("notes", b"mine")
    with pytest.raises(IsADirectoryError, match="did not write"):
        with_weight(1).save(f"{bucket}/photos")
    with pytest.raises(ValueError, match="another kind"):
        with_weight(1).save(f"{bucket}/notes")
    assert objects(bucket) == {"photos/cat.png": b"cat", "notes": b"mine"}


def test_an_unfinished_checkpoint_is_neither_read_nor_called_damaged(bucket, s3):
    train(bucket, 1, model=sharded_model())
    with gated(s3, denying("PUT", "2/adapters.safetensors")), pytest.raises(PermissionError):
        train(bucket, 2, model=sharded_model())
    client(bucket).delete([key for key in objects(bucket) if key.startswith("checkpoint-000003")])
    assert checkpoints(bucket) == ["checkpoint-000001", "checkpoint-000002"]
    assert adapters.describe(bucket)["step"] == 1
    assert train(bucket, 2, model=sharded_model()) == [1]
    assert len(objects(f"{bucket}/checkpoint-000002")) == 2


def test_a_damaged_checkpoint_is_passed_over_but_an_unreachable_one_is_not(bucket, s3):
    train(bucket, 2)
    name = "checkpoint-000002.safetensors"
    gate = lambda r: refusal(400, "Odd") if r.path.endswith(name) else None  # noqa: E731
    with gated(s3, gate), pytest.raises(ConnectionError, match="HTTP 400"):
        train(bucket, 3)
    client(bucket).put(name, objects(bucket)[name][:-1])
    with pytest.warns(UserWarning, match="Passing over"):
        assert train(bucket, 3) == [1, 2]


def test_a_file_that_is_replaced_while_it_is_read_is_not_called_damaged(bucket, s3):
    params = {"w": np.ones(500_000, np.float32)}
    holding(params).save(path := f"{bucket}/model")

    def gate(request):
        if request.range and request.range.ranges[0][0] > 0:
            s3.gate = lambda request: None
            holding({"w": -params["w"]}).save(path)

    with gated(s3, gate), pytest.raises(OSError, match="Another save replaced it"):
        loaded(path, params)


def test_a_run_outlasts_an_outage(bucket, s3):
    def fail(epoch, logs):
        until = time.monotonic() + 3  # The library's own default gives up sooner.
        s3.gate = lambda r: refusal(503, "SlowDown") if time.monotonic() < until else None

    train(bucket, 1, LambdaCallback(on_epoch_end=fail))
    assert checkpoints(bucket) == ["checkpoint-000001.safetensors"]


def assert_refused_before_training(kind, message, folder=None, *callbacks):
    with pytest.raises(kind, match=message) as info:
        train(folder, 1, *callbacks, model=(model := linear()))
    assert model.step == 0
    shown = traceback.TracebackException.from_exception(info.value, capture_locals=True)
    text = "".join(shown.format())
    assert [secret for secret in (KEY, SECRET, TOKEN) if secret in text] == []


@pytest.mark.parametrize("by", ["checkpoint_dir", "ModelCheckpoint"])
def test_a_bucket_that_cannot_be_written_is_refused_before_training(bucket, s3, monkeypatch, by):
    def to(address):
        return (
            [f"{address}/run"]
            if by == "checkpoint_dir"
            else [None, ModelCheckpoint(f"{address}/m")]
        )

    assert_refused_before_training(OSError, "'s3://absent' does not exist", *to("s3://absent"))
    with gated(s3, denying("PUT")):
        message = r"Cannot write .* denied access \(HTTP 403 AccessDenied\)"
        assert_refused_before_training(PermissionError, message, *to(bucket))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
            monkeypatch.setenv(name, f"http://{KEY}:{SECRET}@127.0.0.1:{closed.getsockname()[1]}")
        assert_refused_before_training(ConnectionError, "Check AWS_ACCESS_KEY_ID", *to(bucket))


@pytest.mark.parametrize(
    "address", ["s3://{0}:{0}@name/run", "az://name/run?sig={0}", "https://name/run?sig={0}"]
)
def test_an_address_with_a_credential_is_refused_without_repeating_it(address):
    for call in (adapters.describe, ModelCheckpoint, lambda path: train(path, 1)):
        with pytest.raises(ValueError, match="address") as info:
            call(address.format(SECRET))
        assert SECRET not in str(info.value)


def test_no_file_holds_a_credential(bucket):
    train(bucket, 1, ModelCheckpoint(f"{bucket}/best", "loss", keep=1))
    everything = b"".join(objects(bucket).values()).decode(errors="replace")
    assert [secret for secret in (KEY, SECRET, TOKEN) if secret in everything] == []


def test_of_several_runs_that_start_at_once_one_gets_the_folder(bucket, short_lease):
    refused, others_gone = [], threading.Event()

    def run(_):
        try:
            return train(bucket, 1, LambdaCallback(on_train_begin=lambda _: others_gone.wait(60)))
        except RuntimeError as error:
            refused.append(str(error))
            if len(refused) == 2:
                others_gone.set()

    with ThreadPoolExecutor(3) as pool:
        assert [ran for ran in pool.map(run, range(3)) if ran] == [[0]]
    assert all("in use by a live run" in message for message in refused)


@pytest.mark.parametrize("make", [linear, sharded_model])
def test_a_run_that_was_cut_off_in_an_upload_gives_way(bucket, s3, short_lease, make):
    """The first run's renewals get lost, and its successor runs to the end meanwhile."""
    seen = {}

    def gate(request):
        if request.method == "PUT" and seen.get("owner", b"none") in request.data:
            return refusal(403, "AccessDenied")

    def cut_off(epoch, logs):
        if epoch == 1:
            time.sleep(0.5)  # For the checkpoint in flight.
            seen["owner"], began = objects(bucket)[".adapters.lock"][:32], time.monotonic()
            with gated(s3, gate):
                seen["ran"] = train(bucket, 6, model=make())
            seen["seconds"], seen["objects"] = time.monotonic() - began, objects(bucket)

    with pytest.raises(RuntimeError, match="Another run took over"):
        train(bucket, 9, LambdaCallback(on_epoch_end=cut_off), model=make())
    assert seen["ran"] == [1, 2, 3, 4, 5]
    assert seen["seconds"] > 1
    assert objects(bucket) == seen["objects"]


def test_a_lease_that_lapsed_long_ago_costs_no_wait(bucket, monkeypatch, capsys):
    client(bucket).put(".adapters.lock", b"of a run that was killed")
    monkeypatch.setattr(bucket_store, "LEASE_SECONDS", 1.0)
    time.sleep(1)
    linear().fit(X, X[:, 0], checkpoint_dir=bucket, verbose=2)
    assert "Waiting" not in capsys.readouterr().out
    client(bucket).put(".adapters.lock", b"of a run that was killed")
    monkeypatch.setattr(bucket_store, "LEASE_SECONDS", 2.0)
    linear().fit(X, X[:, 0], checkpoint_dir=bucket, verbose=2)
    assert "Waiting" in capsys.readouterr().out


def test_an_emptied_folder_is_taken_again(bucket):
    def empty(epoch, logs):
        if epoch == 2:
            client(bucket).delete(list(objects(bucket)))

    with pytest.warns(UserWarning, match="earlier checkpoints are gone"):
        train(bucket, 4, LambdaCallback(on_epoch_end=empty), model=sharded_model())
    assert train(bucket, 5, model=sharded_model()) == [4]
