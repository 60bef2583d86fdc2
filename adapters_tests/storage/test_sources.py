"""Shards, folders and pytrees as sources of weights, and the files that are only named."""

import json
import pickle
import random
import re
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file

import adapters
from adapters import DamagedFileError
from adapters_tests.storage.helpers import join_file
from adapters_tests.tools import same_bits

WEIGHTS = {"b": np.float32([1, 2, 3]), "w": np.arange(6, dtype=np.float32).reshape(2, 3)}
INDEX = "model.safetensors.index.json"


def blank(params=WEIGHTS):
    return adapters.Model(lambda params, x: x, params=jax.tree.map(np.zeros_like, params))


def loads(source, **options):
    model = blank()
    model.load_weights(source, **options)
    return same_bits(model.params, WEIGHTS)


def write_index(folder, **places):
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))


@pytest.fixture
def sharded(tmp_path):
    for name, array in WEIGHTS.items():
        save_file({name: array}, tmp_path / f"{name}.safetensors")
    write_index(tmp_path, b="b.safetensors", w="w.safetensors")
    return tmp_path


def test_shards_load_from_their_index_or_folder_and_through_links(sharded):
    assert loads(sharded / INDEX) and loads(str(sharded))
    blobs, snapshot, held = sharded / "blobs", sharded / "snapshot", list(sharded.iterdir())
    blobs.mkdir()
    snapshot.mkdir()
    for number, file in enumerate(held):
        (snapshot / file.name).symlink_to(file.rename(blobs / str(number)))
    assert loads(snapshot / INDEX) and loads(snapshot)


@pytest.mark.parametrize(
    ("shard", "error", "match"),
    [
        ("absent.safetensors", FileNotFoundError, "'absent.safetensors'.*snapshot_download"),
        ("b.safetensors", ValueError, "'w' is in 'b.safetensors', which lacks it"),
        ("../w.safetensors", ValueError, "outside its folder"),
        ("{folder}/w.safetensors", ValueError, "outside its folder"),
    ],
)
def test_an_index_must_keep_its_promises(sharded, shard, error, match):
    write_index(sharded, b="b.safetensors", w=shard.format(folder=sharded))
    with pytest.raises(error, match=match):
        loads(sharded, strict=False, rename=lambda name, array: pytest.fail("It was read."))


def test_a_folder_must_leave_no_doubt(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ValueError, match=r"without.*weights.*'config.json'"):
        loads(tmp_path)
    (tmp_path / "weights.pkl").write_bytes(pickle.dumps(WEIGHTS))
    with pytest.raises(ValueError, match="is a pickle"):
        loads(tmp_path)
    np.savez(tmp_path / "a.npz", **WEIGHTS)
    assert loads(tmp_path)
    save_file({}, tmp_path / "b.safetensors")
    with pytest.raises(ValueError, match=r"several.*'a.npz', 'b.safetensors'"):
        loads(tmp_path)
    save_file(WEIGHTS, tmp_path / "model.safetensors")
    assert loads(tmp_path)


@pytest.mark.parametrize("name", ["w.msgpack", "w.npz", INDEX])
def test_what_a_file_holds_counts_for_more_than_its_name(tmp_path, name):
    save_file(WEIGHTS, tmp_path / name)
    assert loads(tmp_path / name)


def test_a_nested_pytree_gives_its_arrays_and_a_dicts_numbers():
    params = {"layers": [WEIGHTS], "scale": np.float32(2)}
    model = blank(params)
    report = model.load_weights({"params": params | {"scale": 2.0, "name": "net", "f": jnp.tanh}})
    assert report == (["layers/0/b", "layers/0/w", "scale"], [], [])
    assert same_bits(model.params, params)
    with pytest.raises(TypeError, match="the given int holds no arrays"):
        model.load_weights(3)
    with pytest.raises(ValueError, match="Two arrays in the given dict have the path 'a/b'"):
        model.load_weights({"a/b": 1, "a": {"b": 2}})


@pytest.mark.parametrize("through_rename", [False, True])
def test_the_model_shares_no_buffer_that_can_change(through_rename):
    room = np.ones(64, np.float32)
    start = -room.ctypes.data % 64 // 4  # JAX would keep a buffer that is aligned like this.
    given, model = {"b": room[start : start + 3]}, blank()
    rename = (lambda name, array: (name, given[name])) if through_rename else None
    model.load_weights(given, strict=False, rename=rename)
    room[:] = 7
    assert (model.params["b"] == 1).all()


def test_a_jax_array_is_not_copied():
    given, model = jax.device_put(WEIGHTS), blank()
    model.load_weights(given)
    assert model.params["w"].unsafe_buffer_pointer() == given["w"].unsafe_buffer_pointer()


@pytest.mark.parametrize(("dtype", "size"), [("F4", 2), ("F6_E2M3", 3), ("F6_E3M2", 3)])
@pytest.mark.parametrize("sees_arrays", [False, True])
def test_a_packed_dtype_is_in_nobodys_way(tmp_path, dtype, size, sees_arrays):
    header = {
        "b": {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]},
        "q": {"dtype": dtype, "shape": [4], "data_offsets": [12, 12 + size]},
    }
    join_file(path := tmp_path / "f", header, WEIGHTS["b"].tobytes() + bytes(size))
    assert safetensors.safe_open(path, "np").keys() == ["b", "q"]
    rename = (lambda name, array: (name, array.T)) if sees_arrays else None
    assert blank().load_weights(path, strict=False, rename=rename) == (["b"], ["w"], ["q"])
    with pytest.raises(ValueError, match=f"'q' in .* has dtype {dtype}, which cannot be read"):
        blank({"q": np.ones(4, np.float32)}).load_weights(path, strict=False, rename=rename)


@pytest.mark.parametrize(
    ("name", "data", "match"),
    [
        *(("f", pickle.dumps(WEIGHTS, protocol), "is a pickle") for protocol in (2, 3, 4, 5)),
        ("f.npz", pickle.dumps(WEIGHTS), "is a pickle"),
        ("f.bin", pickle.dumps(0x1950A86A20F9469CFC6C, 2), "PyTorch.*torch.load"),
        ("f.gguf", b"GGUF\x03\0\0\0" + bytes(16), "GGUFReader"),
        ("f.onnx", b"\x08\x08\x12\x07pytorch\x1a\x032.1", "onnx.load"),
        ("f.bin", b"version https://git-lfs.github.com/spec/v1\noid sha256:00", "git lfs pull"),
        ("config.json", b'{\n  "model_type": "gpt2"\n}', "is JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_tools_file_is_named(tmp_path, name, data, match):
    (tmp_path / name).write_bytes(data)
    for load in (blank().load, blank().load_weights):
        with pytest.raises(ValueError, match=match) as caught:
            load(tmp_path / name)
        assert not isinstance(caught.value, DamagedFileError)


def test_a_pytorch_archive_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}))
    for load in (loads, blank().load):
        with pytest.raises(ValueError, match=r"PyTorch.*weights_only=True"):
            load(tmp_path / "model.pt")


def test_the_line_that_reads_a_lone_array_works(tmp_path):
    np.save(tmp_path / "w.npy", WEIGHTS["w"])
    with pytest.raises(ValueError, match="single NumPy array") as caught:
        loads(tmp_path / "w.npy")
    exec(re.search("`(weights = .*)`", str(caught.value))[1], scope := {"np": np})
    assert same_bits(scope["weights"], [WEIGHTS["w"]])


def test_load_leaves_an_index_to_load_weights(sharded):
    with pytest.raises(ValueError, match=r"index.*load_weights"):
        blank().load(sharded / INDEX)


def test_garbage_is_still_damage(tmp_path):
    noise = [random.Random(seed).randbytes(100) for seed in range(100)]
    for data in [b"", bytes(100), b"garbage", b"not a checkpoint", *noise]:
        (tmp_path / "f").write_bytes(data)
        with pytest.raises(DamagedFileError):
            blank().load(tmp_path / "f")


@pytest.mark.parametrize("length", [b"\x80\x02\x7d", b"\x81\xa1\x41", b"\x1f\x8b\x08"])
def test_a_headers_length_may_spell_another_tools_signature(tmp_path, length):
    header = json.dumps({"b": {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]}}).encode()
    padded = header.ljust(int.from_bytes(length, "little"))
    (tmp_path / "f").write_bytes(length.ljust(8, b"\0") + padded + bytes(12))
    assert blank().load_weights(tmp_path / "f", strict=False).loaded == ["b"]
