"""Grain and PyTorch, for real."""

import os
import signal
import sys

import grain
import pytest
import torch

from adapters.callbacks import LambdaCallback
from adapters_tests.tools import (
    Crash,
    CrashAt,
    assert_close,
    identity,
    linear,
    points,
    same_bits,
    start_child,
)

X, _ = points(40)
T = X[:, 0] * 2
ROWS = list(zip(X, T, strict=True))


def from_grain(shuffle=False):
    rows = grain.MapDataset.source(ROWS)
    return (rows.shuffle(seed=0) if shuffle else rows).to_iter_dataset().batch(16)


def from_grain_loader(shuffle=False):
    sampler = grain.samplers.IndexSampler(40, shuffle=shuffle, num_epochs=1, seed=0)
    operations = [grain.transforms.Batch(16)]
    return grain.DataLoader(data_source=ROWS, sampler=sampler, operations=operations)


def from_torch(shuffle=False, **options):
    rows = torch.utils.data.TensorDataset(torch.from_numpy(X), torch.from_numpy(T))
    seeded = torch.Generator().manual_seed(0)
    return torch.utils.data.DataLoader(rows, 16, shuffle, generator=seeded, **options)


@pytest.mark.parametrize(
    "loader",
    [
        from_grain,
        from_grain_loader,
        from_torch,
        lambda: grain.MapDataset.source(ROWS).batch(16),
        lambda: from_torch(num_workers=1, multiprocessing_context="spawn"),
    ],
)
def test_a_loader_trains_like_the_arrays(loader):
    model, expected = linear(), linear()
    model.fit(loader(), epochs=2, validation_data=loader(), verbose=0)
    expected.fit(X, T, batch_size=16, epochs=2, shuffle=False, verbose=0)
    assert_close(model.params, expected.params, 1e-6)
    assert_close(model.predict(loader()), expected.predict(torch.from_numpy(X)))


@pytest.mark.parametrize(
    ("loader", "said"),
    [(from_grain, "own state"), (from_grain_loader, "own state"), (from_torch, "skipped ahead")],
)
def test_a_shuffling_loader_resumes_exactly(loader, said, tmp_path, capsys):
    saving = {"epochs": 3, "checkpoint_dir": tmp_path, "checkpoint_every": 1}
    with pytest.raises(Crash):
        linear().fit(loader(True), callbacks=[CrashAt(1, 2)], **saving)
    resumed, unbroken = linear(), linear()
    resumed.fit(loader(True), **saving)
    unbroken.fit(loader(True), epochs=3)
    assert same_bits(resumed.params, unbroken.params) and said in capsys.readouterr().out


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return ROWS[index]


@pytest.mark.parametrize(
    ("rows", "fix"),
    [
        (Rows(), "DataLoader"),
        (torch.utils.data.TensorDataset(torch.ones(8, 4, 4), torch.ones(8, 4)), "DataLoader"),
        (grain.MapDataset.source(list(zip(X, X, strict=True))), r"batch\(32\)"),
    ],
)
def test_a_data_set_of_rows_is_refused(rows, fix):
    with pytest.raises(ValueError, match=f"single rows.*{fix}"):
        linear().fit(rows)


def test_a_distributed_sampler_gives_the_orders_of_a_hand_written_loop():
    sampler = torch.utils.data.DistributedSampler(Rows(), 1, 0)
    loader = torch.utils.data.DataLoader(Rows(), 16, sampler=sampler)
    model, expected = linear(), linear()
    model.fit(loader, epochs=3)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        expected.fit(list(loader))
    assert same_bits(model.params, expected.params)


def test_a_run_by_steps_replays_loaders_that_share_a_generator(tmp_path):
    def run(max_steps, **saving):
        torch.manual_seed(0)
        train, held_out = (torch.utils.data.DataLoader(Rows(), 8, shuffle=True) for _ in range(2))
        fit = {"max_steps": max_steps, "validate_every": 3, "validation_data": held_out}
        return linear().fit(train, **fit, **saving).steps

    run(13, checkpoint_dir=tmp_path)
    assert run(22, checkpoint_dir=tmp_path) == run(22)


def test_bfloat16_tensors_keep_their_values_and_type():
    x = torch.from_numpy(X).bfloat16()
    outputs = identity().predict([(x,)])
    assert outputs.dtype == "bfloat16" and (outputs == x.float().numpy()).all()


def test_a_sigterm_that_also_ends_the_workers_saves(tmp_path):
    with start_child(__name__, tmp_path, start_new_session=True) as job:
        assert any(line == "training\n" for line in job.stdout)
        os.killpg(job.pid, signal.SIGTERM)
        assert job.wait(60) == -signal.SIGTERM
    model = linear()
    model.load(max(tmp_path.glob("checkpoint-*")))
    assert model.step > 20


if __name__ == "__main__":
    rows = torch.utils.data.TensorDataset(torch.ones(10**6, 4), torch.ones(10**6))
    hook = LambdaCallback(on_train_batch_end=lambda batch, _: batch == 20 and print("training"))
    loader = torch.utils.data.DataLoader(rows, 8, num_workers=1)
    linear().fit(loader, checkpoint_dir=sys.argv[1], callbacks=[hook], verbose=0)
