import json
import math
import os
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from adapters import DamagedFileError
from adapters._saving import atomic
from adapters._saving.archive import open_saved, save
from adapters_tests.storage.helpers import (
    DTYPES,
    ODD_NAME,
    assert_same,
    join_file,
    noise,
    read_all,
    split_file,
)

W = {"w": np.arange(6, dtype=np.float32).reshape(2, 3)}


@pytest.fixture
def path(tmp_path):
    save(tmp_path / "model", W, {"step": 1})
    return tmp_path / "model"


@pytest.mark.bits
def test_every_dtype_and_layout_keeps_its_bits(tmp_path):
    arrays = {dtype: jax.device_put(noise(dtype)) for dtype in DTYPES}
    arrays |= {dtype: noise(dtype) for dtype in ("float64", "int64", "uint64", "complex128")}
    arrays |= {
        "transposed": noise("bfloat16").T,
        "strided": noise("int32")[::-2, 1],
        "broadcast": np.broadcast_to(np.float32(3), (2, 2)),
        "scalar": np.float32(2),
        "empty": np.zeros((0, 3), np.float32),
        "key": jax.random.key(1),
        "keys": jax.random.split(jax.random.key(2, impl="rbg"), 3),
        "no keys": jax.random.split(jax.random.key(2), 0),
        "a.b/é[0]": np.ones(1, np.int8),
    }
    save(tmp_path / "model", arrays, {})
    got = read_all(tmp_path / "model")
    assert_same(got, arrays)
    on_host = {name for name, array in got.items() if not isinstance(array, jax.Array)}
    assert on_host == {"float64", "int64", "uint64", "complex128"}
    with safetensors.safe_open(tmp_path / "model", "numpy") as file:
        assert set(file.keys()) == set(arrays)


def test_other_tools_read_the_file(tmp_path):
    save(tmp_path / "model", {"t": W["w"].T, "big": W["w"].astype(">f4")}, {})
    assert_same(safetensors.numpy.load_file(tmp_path / "model"), {"t": W["w"].T, "big": W["w"]})


def test_meta_may_hold_infinity_and_nan(path):
    save(path, {}, {"best": -math.inf, "loss": [math.nan], "name": "é"})
    meta = open_saved(path).meta
    assert (meta["best"], meta["name"]) == (-math.inf, "é")
    assert math.isnan(meta["loss"][0])


def test_read_arrays_can_be_donated(path):
    saved = open_saved(path)
    first = saved.read(saved.shapes)["w"]
    assert not first.committed
    np.testing.assert_array_equal(jax.jit(lambda w: w + 1, donate_argnums=0)(first), W["w"] + 1)
    assert_same(saved.read(saved.shapes), W)


def test_an_open_save_outlives_its_replacement(path):
    saved = open_saved(path)
    save(path, {"w": W["w"] + 1}, {})
    assert_same(saved.read(saved.shapes), W)


@pytest.mark.parametrize("name", [ODD_NAME, f"new/{ODD_NAME}/model", "n" * 255])
def test_odd_relative_paths(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    save(name, W, {})
    assert_same(read_all(name), W)
    assert os.listdir((tmp_path / name).parent) == [(tmp_path / name).name]


def test_saving_through_a_link_keeps_the_link(path):
    link = path.with_name("link")
    link.symlink_to(path)
    save(link, W, {"step": 2})
    assert link.is_symlink()
    assert open_saved(path).meta == {"step": 2}


def test_the_permissions_of_a_new_file_follow_the_umask(path):
    path.unlink()
    before = os.umask(0o027)
    try:
        save(path, W, {})
    finally:
        os.umask(before)
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_live_save_and_other_files_are_left_alone(path):
    path.with_name(".adapters-notes.tmp").write_text("mine")
    with atomic.staged(path) as new:
        new.write_text("half")
        save(path, W, {})
        assert new.read_text() == "half"
    assert sorted(os.listdir(path.parent)) == [".adapters-notes.tmp", "model"]


def test_bad_targets_and_arrays_are_refused(path):
    os.mkfifo(path.with_name("pipe"))
    with pytest.raises(IsADirectoryError, match="folder that Model"):
        save(path.parent, W, {})
    with pytest.raises(OSError, match="special file"):
        save(path.with_name("pipe"), W, {})
    with pytest.raises(NotADirectoryError, match="is a file"):
        save(path / "below", W, {})
    with pytest.raises(ValueError, match="local or mounted"):
        save("bucket://model", W, {})
    with pytest.raises(TypeError, match=r"'words'.*<U1"):
        save(path, {"words": np.array(["a"])}, {})
    assert_same(read_all(path), W)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "message"),
    [
        ("ww", (2, 3), jnp.float32, "lacks 'ww'. Did you mean 'w'"),
        ("w", (3, 2), jnp.float32, r"'w' with shape \(2, 3\).*needs shape \(3, 2\)"),
        ("w", (2, 3), jnp.bfloat16, "dtype float32.*dtype bfloat16"),
    ],
)
def test_a_mismatch_names_both_sides(path, name, shape, dtype, message):
    with pytest.raises(ValueError, match=f"{message}.*load_weights"):
        open_saved(path).read({name: jax.ShapeDtypeStruct(shape, dtype)})


def test_every_flipped_byte_and_every_cut_is_noticed(path):
    data = path.read_bytes()
    flipped = [
        data[:i] + bytes([data[i] ^ mask]) + data[i + 1 :]
        for i in range(len(data))
        for mask in (0x01, 0x10, 0xFF)
    ]
    for spoiled in [*flipped, *(data[:i] for i in range(len(data))), data + b"x"]:
        path.write_bytes(spoiled)
        with pytest.raises(DamagedFileError, match="model' is damaged"):
            read_all(path)


@pytest.mark.parametrize("header_too", [False, True])
def test_a_claim_of_four_terabytes_is_refused_on_opening(path, header_too):
    header, body = split_file(path)
    manifest = json.loads(header["__metadata__"]["adapters.manifest"])
    manifest["arrays"][0]["shape"] = [10**12]
    text = json.dumps(manifest)
    checksum = f"crc32:{zlib.crc32(text.encode()):08x}"
    header["__metadata__"] = {"adapters.manifest": text, "adapters.checksum": checksum}
    if header_too:
        header["w"] |= {"shape": [10**12], "data_offsets": [0, 4 * 10**12]}
    join_file(path, header, body)
    with pytest.raises(DamagedFileError, match="claims"):
        open_saved(path)


def test_a_newer_version_is_refused_by_name(path):
    header, body = split_file(path)
    header["__metadata__"]["adapters.manifest"] = '{"version": 7}'
    join_file(path, header, body)
    with pytest.raises(ValueError, match=r"version 7.*upgrade") as caught:
        open_saved(path)
    assert caught.type is ValueError


def test_foreign_and_missing_paths(tmp_path):
    safetensors.numpy.save_file(W, tmp_path / "foreign")
    np.savez(tmp_path / "foreign.npz", **W)
    for name in ("foreign", "foreign.npz"):
        with pytest.raises(ValueError, match="load_weights") as caught:
            open_saved(tmp_path / name)
        assert caught.type is ValueError
    with pytest.raises(ValueError, match=r"folder.*holds: 'foreign'"):
        open_saved(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        open_saved(tmp_path / "absent")
