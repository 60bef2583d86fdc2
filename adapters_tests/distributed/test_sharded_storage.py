import errno
import os
import resource
import shutil
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import adapters
from adapters import DamagedFileError
from adapters._saving import orbax_io, shards
from adapters._saving.archive import Saved, locate, save
from adapters._saving.stores.base import INDEX, SHARDS
from adapters_tests.storage.helpers import (
    DTYPES,
    ODD_NAME,
    assert_same,
    editing,
    flip,
    holding,
    noise,
    train,
)
from adapters_tests.tools import enable_x64

W = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)


def over(devices, *spec):
    return NamedSharding(Mesh(np.array(jax.devices()[:devices]), "d"), PartitionSpec(*spec))


def split(array=W):
    return {"params/w": jax.device_put(array, over(4, "d"))}


def like(array, sharding):
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


def open_saved(path):
    return Saved(locate(path))


def read_all(path):
    saved = open_saved(path)
    return saved.read(saved.shapes)


def sharded_model():
    return adapters.Model(
        lambda params, x: (x @ params["w"][:4]).mean(1),
        "mse",
        optimizer=optax.sgd(0.1),
        params={"w": W},
        sharding=(over(4).mesh, {"w": PartitionSpec(None, "d")}),
    )


def largest_shard_file(folder):
    paths = [path for path in (folder / SHARDS).rglob("*") if path.is_file()]
    return max(paths, key=lambda path: path.stat().st_size)


@pytest.mark.costly
def test_saved_on_four_devices_loads_on_any_number(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arrays = {dtype: noise(dtype) for dtype in DTYPES}
    arrays |= {"a.b": W, "a/b": W + 1, "keys": jax.random.split(jax.random.key(0), 4)}
    arrays = jax.device_put(arrays | {"empty": np.zeros((4, 0), np.float32)}, over(4, "d"))
    arrays |= {"replicated": jax.device_put(W, over(4)), "host": noise("int32")}
    path = f"{ODD_NAME}/{ODD_NAME}"
    save(path, arrays, {"step": 1})
    assert os.path.isdir(path)
    saved = open_saved(path)
    assert saved.meta == {"step": 1}
    for sharding in (over(2, "d"), None):
        got = saved.read({name: like(array, sharding) for name, array in arrays.items()})
        assert_same(got, arrays)
        for array in got.values():
            assert array.sharding.is_equivalent_to(sharding or over(1), array.ndim)


def test_shards_of_any_grid_join_into_any_other(tmp_path):
    array, devices = noise("int32", (12, 8, 2)), np.array(jax.devices())
    square = Mesh(devices.reshape(2, 2), ("a", "b"))
    specs = [("a", "b"), ("b",), (None, ("b", "a")), (None, "a", "b")]
    grids = [over(3, "d"), *(NamedSharding(square, PartitionSpec(*spec)) for spec in specs)]
    save(tmp_path / "model", {str(i): jax.device_put(array, s) for i, s in enumerate(grids)}, {})
    saved = open_saved(tmp_path / "model")
    for sharding in (*grids, over(4), None):
        got = saved.read(dict.fromkeys(saved.shapes, like(array, sharding)))
        assert_same(got, dict.fromkeys(saved.shapes, array))


def test_another_tool_reads_the_shards_and_each_is_there_once(tmp_path):
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
    save(tmp_path / "model", {"w": jax.device_put(W, NamedSharding(mesh, PartitionSpec("b")))}, {})
    found = safetensors.numpy.load_file(largest_shard_file(tmp_path / "model"))
    assert_same(found, {"w@0,0": W[:32], "w@32,0": W[32:]})


@pytest.mark.parametrize("sharding", [None, "fsdp"])
def test_a_save_leaves_no_copy_on_the_host(tmp_path, sharding):
    """JAX keeps a copy that it had to make: of any array on a GPU, and of int4 on a CPU."""
    model = holding([jnp.full((2048, 2048), n, jnp.int4) for n in range(8)], sharding=sharding)
    model.init(W)
    tracemalloc.start()
    model.save(tmp_path / "model")
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 5 * 2**20  # Of 32 MiB. The last transfer may not have let go yet.
    assert peak < 13 * 2**20


def test_64_bit_shards_come_back_unrounded(tmp_path):
    with enable_x64(True):
        save(tmp_path / "model", split(noise("float64")), {})
    assert_same(read_all(tmp_path / "model"), {"params/w": noise("float64")})


def test_replicated_arrays_make_a_file_that_loads_onto_any_sharding(tmp_path):
    save(tmp_path / "model", {"w": jax.device_put(W, over(4))}, {})
    assert (tmp_path / "model").is_file()
    got = open_saved(tmp_path / "model").read({"w": like(W, over(4, None, "d"))})
    assert_same(got, {"w": W})
    assert got["w"].addressable_data(0).shape == (64, 16)


def test_the_checksum_ignores_sharding_but_not_order_and_gathers_nothing():
    explicit = NamedSharding(jax.make_mesh((2, 2), ("a", "b")), PartitionSpec("a", "b"))
    placed = [jax.device_put(W, s) for s in (over(1), over(4, "d"), over(2, None, "d"), explicit)]
    assert len(set(map(shards.checksum, placed))) == 1
    assert len(set(map(shards.checksum, (W, W.T, W[::-1], -W)))) == 4
    assert "all-gather" not in shards.sums_of_hashes.lower(placed[1]).compile().as_text()


def test_files_and_folders_replace_each_other(tmp_path):
    path = tmp_path / "model"
    for step, is_folder in enumerate([False, True, True, False]):
        save(path, split(W + step) if is_folder else {"params/w": W + step}, {})
        assert (path.is_dir(), os.listdir(tmp_path)) == (is_folder, ["model"])
        assert_same(read_all(path), {"params/w": W + step})


@pytest.mark.filterwarnings("ignore:A save to")
@pytest.mark.parametrize("kinds", [(True, True), (True, False), (False, True)])
def test_a_stop_after_any_rename_leaves_a_save_that_loads(tmp_path, monkeypatch, kinds):
    old, new = (split(W + i) if kind else {"params/w": W + i} for i, kind in enumerate(kinds))
    live, moments = tmp_path / "live", []
    save(live / "model", old, {})

    def photographed(rename):
        def call(source, target):
            rename(source, target)
            if os.path.dirname(target) == str(live):
                moments.append(shutil.copytree(live, tmp_path / str(len(moments))))

        return call

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", photographed(os.rename))
        patch.setattr(os, "replace", photographed(os.replace))
        save(live / "model", new, {})
    for moment, expected in zip(moments, (old, new), strict=True):
        assert_same(read_all(moment / "model"), expected)
        save(moment / "model", {}, {})
        assert [name for name in os.listdir(moment) if not name.endswith(".tmp")] == ["model"]


def test_what_is_not_ours_is_never_deleted(tmp_path):
    save(tmp_path / "model", split(), {})
    (tmp_path / "model" / "notes").write_text("mine")
    save(tmp_path / "model", split(W + 1), {})
    with pytest.raises(IsADirectoryError, match="also holds 'notes'"):
        save(tmp_path / "model", {}, {})
    with pytest.raises(IsADirectoryError, match="did not write"):
        save(tmp_path, split(), {})
    assert (tmp_path / "model" / "notes").read_text() == "mine"


@pytest.mark.parametrize(
    "harm",
    [
        lambda folder: flip(largest_shard_file(folder), 2000),
        lambda folder: os.truncate(largest_shard_file(folder), 100),
        lambda folder: shutil.rmtree(folder / SHARDS),
        lambda folder: (folder / INDEX).unlink(),
    ],
)
def test_damage_is_noticed(tmp_path, harm):
    save(tmp_path / "model", split(), {})
    harm(tmp_path / "model")
    with pytest.raises(DamagedFileError, match=r"model(/adapters.shards/.*)?' is damaged"):
        open_saved(tmp_path / "model").read({"params/w": like(W, over(4, "d"))})


def test_a_full_disk_leaves_the_old_folder(tmp_path):
    save(tmp_path / "model", split(), {})
    large = split(noise("int32", (4, 2**21)))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, before[1]))
    try:
        with pytest.raises(OSError, match="model': File too large"):
            save(tmp_path / "model", large, {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert_same(read_all(tmp_path / "model"), split())


def test_sharded_checkpoints_fall_back_and_are_pruned(tmp_path):
    train(tmp_path, 4, model=sharded_model())
    flip(largest_shard_file(tmp_path / "checkpoint-000004"), 2000)
    with pytest.warns(UserWarning, match="checkpoint-000004"):
        assert train(tmp_path, 4, model=sharded_model()) == [3]
    assert sorted(path.name[-1] for path in tmp_path.glob("check*")) == ["2", "3", "4", "5"]
    train(tmp_path, 6, model=sharded_model())
    assert sorted(path.name[-1] for path in tmp_path.glob("check*")) == ["5", "6", "7"]


def test_a_nan_in_one_shard_makes_no_checkpoint(tmp_path):
    def spoil(epoch, logs):
        model.params = {"w": np.where(W.max() == W, np.nan, W)}

    train(tmp_path, 1, model=(model := sharded_model()))
    with pytest.raises(adapters.NonFiniteError, match="No checkpoint was written"):
        train(tmp_path, 2, adapters.callbacks.LambdaCallback(on_epoch_end=spoil), model=model)
    assert [path.name for path in tmp_path.glob("check*")] == ["checkpoint-000001"]


@pytest.mark.parametrize("writer", ["ours", "Orbax"])
def test_weights_import_from_a_folder_straight_onto_their_devices(tmp_path, writer):
    if writer == "ours":
        save(tmp_path / "model", split() | {"opt_state/w": split()["params/w"]}, {})
    else:
        orbax_io.orbax().PyTreeCheckpointer().save(tmp_path / "model", {"w": split()["params/w"]})
    expected = W.astype(jnp.bfloat16)
    model = holding(
        {"v": np.zeros_like(expected)}, sharding=(over(2).mesh, {"v": PartitionSpec("d")})
    )
    model.init(W)
    model.load_weights(tmp_path / "model", rename={"w": "v"})
    assert_same(model.params, {"v": expected})
    assert model.params["v"].addressable_data(0).shape == (32, 64)


def test_an_export_of_sharded_weights_runs_on_one_device(tmp_path):
    weight = split()["params/w"]
    model = adapters.Model(lambda params, x: x @ params, params=weight, sharding="fsdp")
    model.init(W)
    model.export(tmp_path / "f")
    exported = jax.export.deserialize(bytearray((tmp_path / "f").read_bytes()))
    assert exported.nr_devices == 1
    np.testing.assert_allclose(exported.call(W[:3]), W[:3] @ W, atol=1e-4)


def test_a_mount_that_cannot_rename_folders_is_refused_only_for_split_arrays(tmp_path, monkeypatch):
    def files_only(source, target, replace=os.replace):
        if os.path.isdir(source) and os.path.basename(source) == "new":
            raise OSError(errno.ENOTSUP, "Operation not supported")
        replace(source, target)

    monkeypatch.setattr(os, "replace", files_only)
    with pytest.raises(OSError, match="renaming a folder"):
        train(tmp_path, 1, model=sharded_model())
    assert os.listdir(tmp_path) == [".adapters.lock"]
    assert train(tmp_path, 1) == [0]


@pytest.mark.parametrize("sharding", [None, 4])
def test_a_split_array_must_have_the_shape_that_it_claims(tmp_path, sharding):
    save(tmp_path / "model", split(), {})
    with editing(tmp_path / "model" / INDEX) as manifest:
        manifest["arrays"][0]["shape"] = [2**20, 2**20]
    with pytest.raises(DamagedFileError):
        saved = open_saved(tmp_path / "model")
        saved.read({"params/w": like(saved.shapes["params/w"], sharding and over(sharding, "d"))})
