"""No run is lost: any way out saves, a resume says what changed, and a long run stays cheap."""

import os
import shutil
import signal

import jax
import numpy as np
import optax
import pytest

import adapters
from adapters import callbacks, losses, nn
from adapters_tests.tools import Crash, batches, linear, points, same_bits

X, Y = points(200)
T = X[:, 0] * 2
DATA = batches(X, T, size=40)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def failing(after):
    """A stream that raises once, after so many batches."""
    left = [after]

    def stream():
        for batch in DATA:
            left[0] -= 1
            if left[0] == -1:
                raise Crash
            yield batch

    return stream


def crash_in(hook, error=Crash):
    def second_time(*_, calls=[]):  # noqa: B006
        calls.append(1)
        if len(calls) == 2:
            raise error

    callback = callbacks.Callback()
    setattr(callback, hook, second_time)
    return [callback]


def halving():
    """Acts at each epoch's end, before a later callback fails."""
    return callbacks.ReduceLROnPlateau("loss", 0.5, patience=0, min_delta=1e9)


@pytest.mark.parametrize(
    ("fault", "steps"),
    [
        (lambda: {"x": failing(8)}, 8),
        (lambda: {"validation_data": failing(7)}, 10),
        (lambda: {"callbacks": crash_in("on_train_batch_end", SystemExit)}, 2),
        (lambda: {"callbacks": crash_in("on_epoch_end")}, 10),
    ],
)
def test_an_error_saves_all_that_was_learned(fault, steps, tmp_path):
    def run(callbacks=(), **options):
        model = linear(optimizer=optax.inject_hyperparams(optax.sgd)(0.1))
        options = {"x": DATA, "validation_data": DATA, "epochs": 3, "verbose": 0} | options
        return model.fit(callbacks=[halving(), *callbacks], **options).history, model.params

    with pytest.raises((Crash, SystemExit), match="The run is saved"):
        run(checkpoint_dir=tmp_path, **fault())
    saved = adapters.Model(lambda params, x: x @ params["w"], params={"w": np.ones(4, "f4")})
    saved.load(max(tmp_path.glob("checkpoint-*")))
    assert saved.step == steps
    assert same_bits(run(checkpoint_dir=tmp_path), run())


def test_a_nan_in_the_data_or_a_divergence_saves_up_to_it(tmp_path):
    fit = {"batch_size": 20, "shuffle": False, "verbose": 0}
    broken, mended, unbroken = X.copy(), linear(), linear()
    broken[130] = np.nan
    with pytest.raises(adapters.NonFiniteError, match="The run is saved"):
        linear().fit(broken, T, checkpoint_dir=tmp_path / "a", **fit)
    with pytest.raises(ValueError, match="other data, which differs in x"):
        mended.fit(X, T, checkpoint_dir=tmp_path / "a", **fit)
    mended.allow = "changed_run"
    history = mended.fit(X, T, checkpoint_dir=tmp_path / "a", **fit).history
    assert same_bits((history, mended.params), (unbroken.fit(X, T, **fit).history, unbroken.params))

    with pytest.raises(adapters.NonFiniteError) as caught:
        linear(optimizer=optax.sgd(1e5)).fit(X, T, checkpoint_dir=tmp_path / "b", **fit)
    (saved := linear()).load(*(tmp_path / "b").glob("checkpoint-*"))
    assert saved.step == caught.value.step > 0


def test_an_error_of_the_module_saves_the_steps_before_it(tmp_path):
    def guard(x):
        if (x == X[130]).all(-1).any():
            raise Crash

    def module(params, x):
        jax.debug.callback(guard, x)
        return x @ params

    model = adapters.Model(
        module, "mse", None, optax.sgd(0.1), params=np.ones(4), steps_per_execution=1
    )
    with pytest.raises(Exception, match="The run is saved"):
        model.fit(X, T, batch_size=20, shuffle=False, checkpoint_dir=tmp_path, verbose=0)
    model.load(max(tmp_path.glob("checkpoint-*")))
    assert model.step == 6


def test_what_a_signal_handler_raises_waits_for_the_checkpoint(tmp_path):
    """PyTorch's handler raises when a loader's worker dies."""

    def handler(number, frame):
        raise Crash

    reached, earlier = [], signal.signal(signal.SIGCHLD, handler)
    hook = callbacks.LambdaCallback(
        on_train_batch_end=lambda *_: reached.append(os.kill(os.getpid(), signal.SIGCHLD))
    )
    try:
        with pytest.raises(Crash):
            linear().fit(X, T, callbacks=[hook], checkpoint_dir=tmp_path, verbose=0)
    finally:
        assert signal.signal(signal.SIGCHLD, earlier) is handler
    assert len(reached) == len(list(tmp_path.glob("checkpoint-*"))) == 1


def setup(rate=0.1, weight=1.0, dropout=0.1, decay=None, kind=optax.sgd, inject=False, **fit):
    loss = ["crossentropy", losses.L2(weight=weight)]
    optimizer = optax.inject_hyperparams(kind)(rate) if inject else kind(rate)
    net = nn.Sequential(nn.Dropout(dropout), nn.Linear(3))
    model = adapters.Model(net, loss, None, optimizer, ema=decay or 0.9)
    return model.fit(
        **({"x": X, "y": Y, "validation_data": (X, Y), "batch_size": 100} | fit), verbose=0
    )


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    setup(checkpoint_dir=(folder := tmp_path_factory.mktemp("run")))
    return folder


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"rate": 0.01}, r"the optimizer, or its learning rate .* \(-0.1 then, -0.01 now\)"),
        (
            {"kind": optax.sign_sgd},
            "the optimizer, or its learning rate .* computes something else",
        ),
        ({"weight": 0.5}, "the loss 'l2', or its weight, has other numbers"),
        ({"dropout": 0.5}, "the module has other numbers"),
        ({"decay": 0.5}, "ema was 0.9, and is now 0.5"),
        ({"y": np.where(np.arange(200) == 1, 2 - Y[1] // 2, Y)}, "other data, which differs in y"),
        ({"validation_data": (-X, Y)}, "its validation data differs in x"),
        ({"validation_data": None}, "only one of the two has validation data"),
    ],
)
def test_a_resume_names_what_changed(change, said, finished):
    with pytest.raises(ValueError, match=f"was changed: [^;]*{said}[^;]*'changed_run'"):
        setup(checkpoint_dir=finished, **change)


@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 3, "validation_steps": 1}])
def test_streams_that_share_a_generator_are_replayed_in_turn(options, tmp_path):
    def run(epochs, **saving):
        random = np.random.default_rng(0)

        def stream():
            for _ in range(2):
                rows = random.permutation(200)[:16]
                yield X[rows], T[rows]

        fit = {"validation_data": stream, "validation_freq": [1, 3, 4, 5], "verbose": 0}
        return linear().fit(stream, epochs=epochs, **fit, **options, **saving).history

    run(3, checkpoint_dir=tmp_path)
    assert run(5, checkpoint_dir=tmp_path) == run(5)


def test_ctrl_c_ends_a_replay_and_changes_nothing(tmp_path):
    linear().fit(DATA * 20, checkpoint_dir=tmp_path, verbose=0)
    read, model = [], linear()

    def stream():
        for batch in DATA * 20:
            read.append(batch)
            if len(read) == 5:
                signal.raise_signal(signal.SIGINT)
            yield batch

    with pytest.raises(KeyboardInterrupt):
        model.fit(stream, epochs=2, checkpoint_dir=tmp_path, verbose=0)
    assert (len(read), model.step, len(list(tmp_path.glob("checkpoint-*")))) == (5, 0, 1)


@pytest.mark.costly
def test_checkpoints_do_not_grow_with_the_history_and_bring_it_back_whole(tmp_path):
    def run(epochs, *hooks, **saving):
        model = adapters.Model(nn.Linear(10), "crossentropy", ["confusion_matrix"], optax.sgd(0.1))
        fit = {"validation_data": (X[:8], Y[:8]), "validation_freq": 4, "callbacks": hooks}
        return model.fit(X[:8], Y[:8], epochs=epochs, verbose=0, **fit, **saving)

    def size():
        return max(tmp_path.glob("checkpoint-*")).stat().st_size

    run(36, checkpoint_dir=tmp_path)
    early = size()
    resumed, unbroken = run(100, checkpoint_dir=tmp_path), run(140)
    assert size() < 1.05 * early and resumed.epoch == list(range(100))

    pages = tmp_path / "adapters.history"
    delete = callbacks.LambdaCallback(on_epoch_end=lambda i, _: i == 105 and shutil.rmtree(pages))
    run(139, delete, checkpoint_dir=tmp_path)
    assert same_bits(run(140, checkpoint_dir=tmp_path).history, unbroken.history)

    min(pages.iterdir()).unlink()
    with pytest.warns(UserWarning, match="history lacks some earlier epochs"):
        assert run(141, checkpoint_dir=tmp_path).epoch == list(range(106, 141))
