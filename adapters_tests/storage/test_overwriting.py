"""What a save or an export may replace, who may read it, and the limits on what is read."""

import itertools
import os
import stat

import numpy as np
import optax
import pytest
from safetensors.numpy import save_file

import adapters
from adapters.callbacks import CSVLogger, LambdaCallback, ModelCheckpoint
from adapters_tests.tools import ROOT, linear, points, same_bits

X, _ = points()
Y = X[:, 0]
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


@pytest.fixture
def model():
    model = linear()
    model.init(X)
    return model


def two_layers(freeze):
    params = {"a": np.eye(4, dtype="float32"), "b": np.ones(4, "float32")}
    return adapters.Model(
        lambda params, x: x @ params["a"] @ params["b"], params=params, freeze=freeze
    )


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def assert_refused(write, path, message):
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        write(path)
    assert path.read_bytes() == before


def test_a_save_and_an_export_replace_only_their_own_kind(model, tmp_path):
    pytest.importorskip("flatbuffers")
    for _ in range(2):
        model.save(tmp_path / "save.jax")
        model.export(tmp_path / "export")
    assert_refused(model.export, tmp_path / "save.jax", "is a save of Model.save")
    assert_refused(model.save, tmp_path / "export", "is an export of Model.export")


def test_the_files_of_other_tools_stay(model, tmp_path):
    save_file({"w": X[0]}, base := tmp_path / "model.safetensors")
    (table := tmp_path / "rows.csv").write_text("a,b\n1,2\n")
    assert_refused(model.save, base, "another tool wrote")
    assert_refused(model.save, table, "another kind")
    assert_refused(lambda path: model.fit(X, Y, callbacks=ModelCheckpoint(path)), base, "another")
    assert model.step == 0


@pytest.mark.parametrize(("name", "kept"), [("m", 0), ("m", 100), ("m.safetensors", 5)])
def test_an_empty_or_damaged_save_is_replaced(model, tmp_path, name, kept):
    model.save(path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:kept])
    model.save(path)
    (other := linear()).load(path)
    assert same_bits(other.params, model.params)


def test_a_trainable_only_save_leaves_the_weights_that_it_needs(tmp_path):
    def tuned(path):
        two_layers("a").save(path, trainable_only=True)

    two_layers(None).save(tmp_path / "base")
    two_layers("b").save(tmp_path / "first-stage", trainable_only=True)
    assert_refused(tuned, tmp_path / "base", "holds 'a', 'b'")
    assert_refused(tuned, tmp_path / "first-stage", "holds 'a',")
    for _ in range(2):
        tuned(tmp_path / "tuned")


def test_an_export_holds_no_source_location(model, tmp_path):
    pytest.importorskip("flatbuffers")
    model.predict(X)
    model.export(tmp_path / "m.jax")
    data = (tmp_path / "m.jax").read_bytes()
    assert [text for text in (b".py", os.fsencode(ROOT), b"<lambda>") if text in data] == []


@posix
@pytest.mark.parametrize("write", ["save", "export"])
def test_a_private_file_stays_private_even_while_it_is_staged(model, tmp_path, monkeypatch, write):
    pytest.importorskip("flatbuffers")
    (path := tmp_path / "m").touch(0o600)
    fsync, stages = os.fsync, set()

    def look(descriptor):
        stages.update(map(mode, tmp_path.glob(".adapters-*")))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", look)
    getattr(model, write)(path)
    assert (mode(path), stages) == (0o600, {0o700})


@posix
def test_checkpoints_logs_and_plots_stay_private(tmp_path):
    def run(epochs):
        wider = LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update({f"at{epoch}": 1.0}))
        hooks = [wider, CSVLogger(tmp_path / "log.csv")]
        history = linear().fit(X, Y, epochs=epochs, callbacks=hooks, checkpoint_dir=tmp_path)
        history.plot(tmp_path / "curves.png")

    run(1)
    for path in tmp_path.glob("[cl]*"):
        path.chmod(0o600)
    run(3)
    assert [mode(path) for path in tmp_path.glob("[cl]*")] == [0o600] * 5


def test_a_huge_index_is_not_read(model, tmp_path):
    with (path := tmp_path / "model.safetensors.index.json").open("w") as file:
        file.write('{"weight_map": {"w": "model-1.safetensors"')
        file.truncate(3 * 2**30)
    with pytest.raises(ValueError, match="at most 100,000,000"):
        model.load_weights(path)
    path.unlink()


def nested(depth):
    tree = X
    for _ in range(depth):
        tree = {"a": tree}
    return tree


@pytest.mark.parametrize(
    "use",
    [
        lambda model, tree: model.load_weights(tree),
        lambda model, tree: adapters.Model(lambda params, x: x, params=tree),
        lambda model, tree: setattr(model, "params", tree),
        lambda model, tree: model.predict(tree),
        lambda model, tree: model.train_on_batch(X, tree),
        lambda model, tree: model.fit(X, Y, validation_data=(tree, Y)),
        lambda model, tree: model.evaluate(iter([(tree, Y)])),
    ],
)
def test_a_tree_that_is_too_deep_is_refused(model, use):
    with pytest.raises(ValueError, match="more than 200 levels"):
        use(model, nested(5000))


def test_a_tree_within_the_limit_is_read(model):
    deep = adapters.Model(lambda params, x: x, params=nested(200))
    assert len(deep.load_weights(nested(200)).loaded) == 1


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"seed": itertools.count()}, "more than 10,000"),
        ({"seed": range(10**30)}, "more than 10,000"),
        ({"rate": itertools.repeat(0.1), "seed": range(2)}, "rate has more than 2 values"),
    ],
)
def test_an_endless_sequence_of_members_is_refused(values, message):
    with pytest.raises(ValueError, match=message):
        adapters.Ensemble(lambda seed, rate=0.1: linear(optimizer=optax.sgd(rate)), **values)
