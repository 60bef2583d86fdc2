import math
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from adapters import DamagedFileError
from adapters_tests.storage.helpers import (
    DTYPES,
    ODD_NAME,
    X,
    assert_same,
    blank,
    editing,
    holding,
    join_file,
    loaded,
    noise,
    round_trip,
    split_file,
)
from adapters_tests.tools import linear

W = {"w": np.arange(6, dtype=np.float32).reshape(2, 3)}


def save(path, params=W):
    holding(params).save(path)


@pytest.fixture
def path(tmp_path):
    save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.bits
def test_every_dtype_and_layout_keeps_its_bits(tmp_path):
    arrays = {dtype: jax.device_put(noise(dtype)) for dtype in DTYPES}
    arrays |= {d: noise(d, (40,)) for d in ("float64", "int64", "uint64", "complex128")}
    arrays |= {
        "transposed": noise("bfloat16", (40, 8)).T,
        "strided": noise("int32", (400, 2))[::-2, 1],
        "broadcast": np.broadcast_to(np.float32(3), (20, 20)),
        "scalar": jnp.float32(2),
        "empty": jnp.zeros((0, 3), np.float32),
        "key": jax.random.key(1),
        "keys": jax.random.split(jax.random.key(2, impl="rbg"), 3),
        "no keys": jax.random.split(jax.random.key(2), 0),
        "a.b/é[0]": jnp.ones(1, np.int8),
    }
    assert_same(round_trip(arrays, tmp_path), arrays)
    with safetensors.safe_open(max(tmp_path.glob("checkpoint-*")), "numpy") as file:
        names = set(file.keys())
    assert {f"run/callbacks/Keeper/0/{name}" for name in arrays} <= names


def test_other_tools_read_the_file(tmp_path):
    wide = np.arange(600, dtype=np.float32).reshape(20, 30)
    round_trip({"t": wide.T, "big": wide.astype(">f4")}, tmp_path)
    held = safetensors.numpy.load_file(min(tmp_path.glob("checkpoint-*")))
    got = {name: held[f"run/callbacks/Keeper/0/{name}"] for name in ("t", "big")}
    assert_same(got, {"t": wide.T, "big": wide})


def test_meta_may_hold_infinity_and_nan(tmp_path):
    state = round_trip({"best": -math.inf, "loss": [math.nan], "name": "é"}, tmp_path)
    assert (state["best"], state["name"]) == (-math.inf, "é")
    assert math.isnan(state["loss"][0])


def test_training_on_a_loaded_model_leaves_the_file_as_it_was(tmp_path):
    linear().save(path := tmp_path / "model")
    (model := linear()).load(path)
    assert not model.params["w"].committed
    model.fit(X, X[:, 0], verbose=0)
    model.load(path)
    assert (model.params["w"] == 1).all()


def test_an_open_save_outlives_its_replacement(path):
    def replace(name):
        save(path, {"w": W["w"] + 1})
        return name

    (model := blank(W)).load_weights(path, rename=replace)
    assert_same(model.params, W)


@pytest.mark.parametrize("name", [ODD_NAME, f"new/{ODD_NAME}/model", "n" * 255])
def test_odd_relative_paths(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    save(name)
    assert_same(loaded(name, W), W)
    assert os.listdir((tmp_path / name).parent) == [(tmp_path / name).name]


def test_saving_through_a_link_keeps_the_link(path):
    link = path.with_name("link")
    link.symlink_to(path)
    save(link, {"w": -W["w"]})
    assert link.is_symlink()
    assert_same(loaded(path, W), {"w": -W["w"]})


def test_the_permissions_of_a_new_file_follow_the_umask(path):
    path.unlink()
    before = os.umask(0o027)
    try:
        save(path)
    finally:
        os.umask(before)
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_live_save_and_other_files_are_left_alone(path, monkeypatch):
    def save_meanwhile(descriptor):
        monkeypatch.undo()
        save(path, {"w": -W["w"]})

    (notes := path.with_name(".adapters-notes.tmp")).mkdir()
    os.utime(notes, (0, 0))
    monkeypatch.setattr(os, "fsync", save_meanwhile)
    save(path, {"w": W["w"] + 1})
    assert_same(loaded(path, W), {"w": W["w"] + 1})
    assert sorted(os.listdir(path.parent)) == [".adapters-notes.tmp", "model"]


def test_bad_targets_are_refused(path):
    os.mkfifo(path.with_name("pipe"))
    with pytest.raises(IsADirectoryError, match="folder that Model"):
        save(path.parent)
    with pytest.raises(OSError, match="special file"):
        save(path.with_name("pipe"))
    with pytest.raises(NotADirectoryError, match="is a file"):
        save(path / "below")
    with pytest.raises(ValueError, match="local or mounted"):
        save("bucket://model")
    assert_same(loaded(path, W), W)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "message"),
    [
        ("ww", (2, 3), jnp.float32, "lacks 'params/ww'. Did you mean 'params/w'"),
        ("w", (3, 2), jnp.float32, r"'params/w' with shape \(2, 3\).*needs shape \(3, 2\)"),
        ("w", (2, 3), jnp.bfloat16, "dtype float32.*dtype bfloat16"),
    ],
)
def test_a_mismatch_names_both_sides(path, name, shape, dtype, message):
    with pytest.raises(ValueError, match=f"{message}.*load_weights"):
        loaded(path, {name: jnp.zeros(shape, dtype)})


def test_every_flipped_byte_and_every_cut_is_noticed(path):
    data, model = path.read_bytes(), blank(W)
    model.init(X)
    flipped = [
        data[:i] + bytes([data[i] ^ mask]) + data[i + 1 :]
        for i in range(len(data))
        for mask in (0x01, 0x10, 0xFF)
    ]
    for spoiled in [*flipped, *(data[:i] for i in range(len(data))), data + b"x"]:
        path.write_bytes(spoiled)
        with pytest.raises(DamagedFileError, match="model' is damaged"):
            model.load(path)


@pytest.mark.parametrize("header_too", [False, True])
def test_a_claim_of_four_terabytes_is_refused_on_opening(path, header_too):
    with editing(path) as manifest:
        manifest["arrays"][0]["shape"] = [10**12]
    header, body = split_file(path)
    if header_too:
        header["params/w"] |= {"shape": [10**12], "data_offsets": [0, 4 * 10**12]}
    join_file(path, header, body)
    with pytest.raises(DamagedFileError, match="claims"):
        loaded(path, W)


def test_a_newer_version_is_refused_by_name(path):
    header, body = split_file(path)
    header["__metadata__"]["adapters.manifest"] = '{"version": 7}'
    join_file(path, header, body)
    with pytest.raises(ValueError, match=r"version 7.*upgrade") as caught:
        loaded(path, W)
    assert caught.type is ValueError


def test_foreign_and_missing_paths(tmp_path):
    safetensors.numpy.save_file(W, tmp_path / "foreign")
    np.savez(tmp_path / "foreign.npz", **W)
    for name in ("foreign", "foreign.npz"):
        with pytest.raises(ValueError, match="load_weights") as caught:
            loaded(tmp_path / name, W)
        assert caught.type is ValueError
    with pytest.raises(ValueError, match=r"folder.*holds: 'foreign'"):
        loaded(tmp_path, W)
    with pytest.raises(FileNotFoundError, match="absent"):
        loaded(tmp_path / "absent", W)
