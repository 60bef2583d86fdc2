"""Grain and PyTorch, for real."""

import os
import signal
import sys

import grain
import numpy as np
import optax
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import adapters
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


class Tables(Rows):
    """Its items could be batches, or rows with two axes."""

    def __getitem__(self, index):
        return X[None].repeat(40, 0)[index], T


def test_a_data_set_whose_items_could_be_batches_is_asked_about():
    with pytest.raises(ValueError, match=r"could be single rows.*DataLoader.*lambda: iter"):
        linear().evaluate(Tables())
    assert linear().evaluate(lambda: iter(Tables())) == pytest.approx(linear().evaluate(X, T))


PAIRS = [(i % 5, (i + 1) % 5) for i in range(40)]


@pytest.mark.parametrize(
    "loader",
    [
        lambda: torch.utils.data.DataLoader(PAIRS, 8),
        lambda: grain.MapDataset.source(PAIRS).batch(8).to_iter_dataset(),
        lambda: grain.load(PAIRS, num_epochs=1, batch_size=8),
    ],
)
def test_a_loader_that_batches_may_give_flat_integers(loader):
    model = adapters.Model(adapters.nn.Embedding(5, 5), "crossentropy")
    assert model.evaluate(loader()) == pytest.approx(model.evaluate(*np.transpose(PAIRS)))


def persistent(kind=torch.utils.data.DataLoader):
    return kind(Rows(), 8, shuffle=True, num_workers=1, persistent_workers=True)


def looping(loader):
    return lambda: ((x.numpy(), t.numpy()) for x, t in loader)


LOSS = pytest.approx(np.mean((X.sum(1) - T) ** 2), rel=1e-5)
forks = pytest.mark.filterwarnings("ignore:.*fork")


@forks
@pytest.mark.parametrize(
    "way", [lambda d: d, lambda d: lambda: d, lambda d: lambda: iter(d), looping]
)
def test_persistent_workers_serve_for_training_and_validation(way):
    loader, model = way(persistent()), linear(optimizer=optax.sgd(0.0))
    history = model.fit(loader, validation_data=loader, epochs=2, verbose=0).history
    assert history == {"loss": [LOSS] * 2, "val_loss": [LOSS] * 2}


@forks
@pytest.mark.parametrize("way", [lambda d: d, lambda d: lambda: d])
@pytest.mark.parametrize("kind", [torch.utils.data.DataLoader, StatefulDataLoader])
def test_persistent_workers_serve_others_midway_through_an_epoch(kind, way):
    loader, model, seen = way(persistent(kind)), linear(optimizer=optax.sgd(0.0)), []
    hook = LambdaCallback(on_train_batch_end=lambda *_: seen.append(model.evaluate(loader)["loss"]))
    history = model.fit(loader, validation_data=loader, validate_every=2, callbacks=[hook])
    assert history.history["loss"] == [LOSS]
    assert history.steps["val_loss"] + seen == [LOSS] * 8


@forks
def test_persistent_workers_may_be_peeked_at_before_an_epoch():
    loader, model = persistent(), linear(optimizer=optax.sgd(0.0))
    hook = LambdaCallback(on_epoch_begin=lambda *_: next(iter(loader)))
    assert model.fit(loader, epochs=2, callbacks=[hook], verbose=0).history["loss"] == [LOSS] * 2


@forks
@pytest.mark.parametrize("fit", [{"validate_every": 2}, {"steps_per_epoch": 3, "epochs": 2}])
def test_persistent_workers_behind_a_generator_cannot_validate_midway(fit):
    loader, model = looping(persistent()), linear()
    with pytest.raises(ValueError, match=r"persistent_workers=True.*Pass the DataLoader itself"):
        model.fit(loader, validation_data=loader, verbose=0, **fit)
    assert model.step == 0


class Augmented(Rows):
    def __getitem__(self, index):
        return X[index] + torch.rand(()).item(), T[index]


def stateful(rows=Rows, **options):
    torch.manual_seed(0)
    return {"x": StatefulDataLoader(rows(), 8, shuffle=True, **options)}


def sharing_a_generator():
    seeded = torch.Generator().manual_seed(0)
    held_out = torch.utils.data.DataLoader(Rows(), 8, generator=seeded)
    return stateful(generator=seeded) | {"validation_data": held_out}


@forks
@pytest.mark.parametrize("crash", [(1, 3), (2, 0)])
@pytest.mark.parametrize(
    ("data", "said"),
    [
        (stateful, "own state_dict"),
        (lambda: stateful(num_workers=2), "own state_dict"),
        (lambda: stateful(num_workers=1, persistent_workers=True), "own state_dict"),
        (lambda: stateful(generator=torch.Generator().manual_seed(1)), "Resuming"),
        (lambda: stateful(Augmented), "skipped ahead"),
        (lambda: stateful(Augmented, num_workers=1), "skipped ahead"),
        (lambda: stateful(Augmented, num_workers=1, persistent_workers=True), "skipped ahead"),
        (sharing_a_generator, "skipped ahead"),
    ],
)
def test_a_stateful_loader_resumes_exactly(data, said, crash, tmp_path, capsys):
    saving = {"epochs": 4, "checkpoint_dir": tmp_path, "checkpoint_every": 1}
    with pytest.raises(Crash):
        linear().fit(**data(), callbacks=[CrashAt(*crash)], **saving)
    resumed, unbroken = linear(), linear()
    resumed.fit(**data(), **saving)
    unbroken.fit(**data(), epochs=4)
    assert same_bits(resumed.params, unbroken.params)
    assert said in capsys.readouterr().out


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


@pytest.mark.parametrize("way", ["subset", "sampler", "tensors"])
def test_a_second_fold_of_the_same_length_does_not_resume_the_first(way, tmp_path):
    def fold(rows):
        data, every = torch.utils.data, from_torch().dataset
        if way == "sampler":
            return data.DataLoader(every, 4, sampler=data.SubsetRandomSampler(rows))
        own = data.Subset(every, rows) if way == "subset" else data.TensorDataset(*every[rows])
        return data.DataLoader(own, 4, shuffle=True)

    saving = {"checkpoint_dir": tmp_path, "verbose": 0}
    linear().fit(fold(np.arange(20)), **saving)
    with pytest.raises(ValueError, match="the loader's rows"):
        linear().fit(fold(np.arange(20, 40)), epochs=2, **saving)
    assert linear().fit(fold(list(range(20))), epochs=2, **saving).epoch == [0, 1]
