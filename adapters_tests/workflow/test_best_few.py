"""`ModelCheckpoint(keep=, trainable_only=)` and `best_path`."""

import numpy as np
import optax
import pytest

import adapters
from adapters import callbacks
from adapters_tests.tools import Crash, CrashAt, linear, points, same_bits

X, _ = points()
SCORES = [0.2, 0.9, 0.1, 0.5, np.nan, 0.7, 0.6, 0.3]


def run(folder, *others, model=None, epochs=8, name="{epoch}", resumes=False, **options):
    score = callbacks.LambdaCallback(on_epoch_end=lambda e, logs: logs.update(score=SCORES[e]))
    options = {"monitor": "score", "mode": "max", "keep": 3} | options
    saver = callbacks.ModelCheckpoint(folder / f"{name}.safetensors", **options)
    saving = {"checkpoint_dir": folder / "run"} if resumes else {}
    hooks = [score, saver, *others]
    (model or linear()).fit(X, X[:, 0], epochs=epochs, callbacks=hooks, verbose=0, **saving)
    return saver


def epochs_in(folder):
    return sorted(adapters.describe(path)["step"] // 2 for path in folder.glob("*.safetensors"))


@pytest.mark.parametrize("best_only", [False, True])
def test_the_best_three_stay_and_no_other_file_goes(tmp_path, best_only):
    (other := tmp_path / "99.safetensors").write_text("someone else's")
    saver = run(tmp_path, save_best_only=best_only)
    other.unlink()
    assert epochs_in(tmp_path) == [2, 6, 7]
    assert (saver.best_path, saver.best) == (str(tmp_path / "2.safetensors"), 0.9)


@pytest.mark.parametrize("epoch", [3, 6])
def test_a_resumed_run_goes_on_with_the_same_files(tmp_path, epoch):
    with pytest.raises(Crash):
        run(tmp_path, CrashAt(epoch, 1), resumes=True)
    assert run(tmp_path, resumes=True).best_path == str(tmp_path / "2.safetensors")
    assert epochs_in(tmp_path) == [2, 6, 7]
    assert run(tmp_path, resumes=True).best_path == str(tmp_path / "2.safetensors")


def test_a_resumed_run_deletes_nothing_under_its_old_filepath(tmp_path):
    run(tmp_path, epochs=3, name="old-{epoch}", resumes=True)
    run(tmp_path, name="new-{epoch}", resumes=True)
    assert epochs_in(tmp_path) == [1, 2, 3, 4, 6, 7]


def test_a_worse_model_does_not_take_a_better_ones_name(tmp_path):
    run(tmp_path, name="{score:.0f}")
    assert epochs_in(tmp_path) == [2, 4]


def test_a_later_fit_of_the_same_model_must_beat_the_best_file(tmp_path):
    run(tmp_path, model=(model := linear()))
    assert run(tmp_path, model=model).best_path == str(tmp_path / "2.safetensors")
    assert epochs_in(tmp_path) == [2, 6, 7]


def test_without_a_validation_the_newest_stay(tmp_path):
    assert run(tmp_path, monitor="val_loss", keep=2).best_path == str(tmp_path / "8.safetensors")
    assert epochs_in(tmp_path) == [7, 8]


def test_newer_files_never_push_out_those_that_were_ranked(tmp_path):
    saver = callbacks.ModelCheckpoint(tmp_path / "{step}.safetensors", keep=1)
    (model := linear()).fit(X, X[:, 0], validation_data=(X, X[:, 0]), callbacks=[saver], verbose=0)
    with pytest.raises(ValueError, match="needs a validation"):
        model.fit(X, X[:, 0], callbacks=[saver], verbose=0)
    assert epochs_in(tmp_path) == [1]


def test_one_file_has_a_best_path_too(tmp_path):
    saver = run(tmp_path, name="best", keep=None, save_best_only=True)
    assert adapters.describe(saver.best_path)["step"] == 4
    with pytest.raises(ValueError, match="needs a name for each file"):
        run(tmp_path, name="best")


def test_a_lora_run_writes_only_its_factors(tmp_path):
    def tuned():
        net = adapters.lora(lambda params, x: (x @ params["w"]).mean(1), "w", rank=1)
        base = {"w": np.ones((4, 2**14), np.float32)}
        return adapters.Model(net, "mse", None, optax.sgd(0.1), params=base)

    saver = run(tmp_path, model=(model := tuned()), epochs=2, trainable_only=True)
    assert (tmp_path / "2.safetensors").stat().st_size < 2 * 4 * 2**14
    (loaded := tuned()).load(saver.best_path)
    assert same_bits(loaded.params, model.params)
