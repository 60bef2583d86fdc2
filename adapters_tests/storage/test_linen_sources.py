"""Linen's variables, as Flax and Orbax write them."""

import json
import tracemalloc

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import msgpack
import numpy as np
import orbax.checkpoint as ocp
import pytest

import adapters
from adapters import DamagedFileError
from adapters_tests.storage.helpers import assert_same, entries
from adapters_tests.tools import by_path, same_bits

X = np.ones((2, 3), np.float32)
ODD_TREE = {
    "layers": [jnp.full((2, 3), 1.5, jnp.bfloat16), {"a.b": np.arange(300, dtype=np.int16)}],
    "tiny": np.int8([1, 2, 3, 4]),
    "step": 3,
    "nothing": None,
}


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm(use_running_average=True)(nn.Dense(2)(x))


@pytest.fixture(scope="module")
def variables():
    rng, shapes = np.random.default_rng(0), jax.eval_shape(Net().init, jax.random.key(0), X)
    return jax.tree.map(lambda s: jnp.asarray(rng.random(s.shape, np.float32)), shapes)


@pytest.fixture
def loads(variables):
    def loads(source):
        model = adapters.Model(Net())
        model.init(X)
        model.load_weights(source)
        return same_bits(
            (model.params, model.states), (variables["params"], variables["batch_stats"])
        )

    return loads


def save_standard(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)


def save_with(**options):
    return lambda *args: ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(*args)


def test_variables_load_from_memory_and_from_msgpack(variables, loads, tmp_path):
    (tmp_path / "flax_model.msgpack").write_bytes(flax.serialization.to_bytes(variables))
    assert loads(flax.core.freeze(variables)) and loads(tmp_path)
    with pytest.raises(ValueError, match=r"msgpack.*load_weights"):
        adapters.Model(Net()).load(tmp_path / "flax_model.msgpack")


@pytest.mark.parametrize("chunk", [2**30, 8])
def test_msgpack_gives_what_flax_wrote(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(flax.serialization, "MAX_CHUNK_SIZE", chunk)
    tree = ODD_TREE | {"scalar": np.float16(2), "empty": np.ones((0, 2))}
    (tmp_path / "f").write_bytes(flax.serialization.to_bytes(tree | {"name": "net"}))
    assert_same(entries(tmp_path / "f"), by_path(jax.tree.map(np.asarray, tree)))


def test_a_checkpoint_of_flax_needs_no_suffix(variables, loads, tmp_path):
    (tmp_path / "checkpoint_7").write_bytes(flax.serialization.to_bytes(variables))
    assert loads(tmp_path)


def test_msgpack_in_shards(tmp_path):
    (tmp_path / "1.msgpack").write_bytes(flax.serialization.to_bytes({"a": {"w": X}}))
    index = json.dumps({"weight_map": {"a/w": "1.msgpack"}})
    (tmp_path / "flax_model.msgpack.index.json").write_text(index)
    assert_same(entries(tmp_path), {"a/w": X})


def test_every_cut_of_msgpack_is_damage(variables, tmp_path):
    data = flax.serialization.to_bytes(variables)
    for spoiled in [*(data[:size] for size in range(len(data))), data + b"x"]:
        (tmp_path / "f.msgpack").write_bytes(spoiled)
        with pytest.raises(DamagedFileError):
            entries(tmp_path / "f.msgpack")


def packed_array(dtype, shape, data=b""):
    return msgpack.ExtType(1, msgpack.packb((shape, dtype, data)))


def chunked(*chunks):
    numbered = {str(number): chunk for number, chunk in enumerate(chunks)}
    return {"w": {"__msgpack_chunked_array__": True, "shape": {"0": 3}, "chunks": numbered}}


@pytest.mark.parametrize(
    "data",
    [
        {"a": {"k" * 50_000: {str(i): 1 for i in range(4000)}}},
        {"params": {"k" * 200: [[1] * 2000] * 45}},
        chunked(packed_array("<U10000", [0]), packed_array("int8", [50_000], bytes(50_000))),
        {"w": packed_array("float32", [10**12], bytes(4))},
        {"w": packed_array("object", [1], bytes(8))},
        b"\xdd\x00\x01\x00\x00" * 1000 + bytes(90_000),
        b"\xdc\x08\x00" * 1000 + bytes(90_000),
        {"w": msgpack.ExtType(1, b"\xdd\x00\x01\x00\x00" * 1000 + bytes(90_000))},
        b"\x81\xa1a" * 900 + b"\x01",
    ],
    ids=["names", "numbers", "chunks", "shape", "objects", "lists", "depth", "inner", "maps"],
)
def test_a_small_msgpack_file_is_refused_in_little_memory(tmp_path, data):
    (tmp_path / "f.msgpack").write_bytes(data if isinstance(data, bytes) else msgpack.packb(data))
    model = adapters.Model(lambda params, x: x, params={"w": X})
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"f\.msgpack"):
            model.load_weights(tmp_path / "f.msgpack")
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "save",
    [
        lambda *args: ocp.PyTreeCheckpointer().save(*args),
        save_standard,
        ocp.v1.save,
        save_with(use_ocdbt=False),
        save_with(use_zarr3=True),
    ],
    ids=["pytree", "standard", "v1", "files", "zarr3"],
)
def test_orbax_gives_what_it_wrote(tmp_path, save):
    save(tmp_path / "saved", ODD_TREE)
    moved = (tmp_path / "saved").rename(tmp_path / "odd [name] %20*")
    assert_same(entries(moved), by_path(jax.tree.map(np.asarray, ODD_TREE)))


def test_a_managers_folder_gives_its_latest_finished_step(variables, loads, tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        for step, tree in [(9, jax.tree.map(jnp.zeros_like, variables)), (10, variables)]:
            items = {"state": ocp.args.StandardSave(tree), "notes": ocp.args.JsonSave({})}
            manager.save(step, args=ocp.args.Composite(**items))
    assert loads(tmp_path) and not loads(tmp_path / "9")
    (tmp_path / "9").rename(tmp_path / "11.orbax-checkpoint-tmp")
    assert loads(tmp_path)
    save_standard(tmp_path / "10" / "other", {"x": X})
    with pytest.raises(ValueError, match=r"several.*'other', 'state'"):
        loads(tmp_path)


def test_a_lost_orbax_chunk_is_not_read_as_zeros(tmp_path):
    save_with(use_ocdbt=False)(tmp_path / "saved", {"x": X})
    (tmp_path / "saved" / "x" / "0.0").unlink()
    with pytest.raises(DamagedFileError, match="'x' cannot be read"):
        entries(tmp_path / "saved")
