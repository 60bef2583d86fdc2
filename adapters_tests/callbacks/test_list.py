import inspect

import pytest

from adapters import callbacks
from adapters.callbacks import Callback, LambdaCallback, ModelCheckpoint, TensorBoard
from adapters_tests.callbacks.scripted import slowed_by
from adapters_tests.tools import linear, points

X, Y = points(8)


class Counter(Callback):
    def __init__(self, count=0):
        self.count = count

    def get_state(self):
        return {"count": self.count}

    def set_state(self, state):
        self.count = state["count"]


def fit(given, **options):
    model = linear()
    model.fit(X, Y, batch_size=4, verbose=0, callbacks=given, **options)
    return model


@pytest.mark.parametrize("form", [lambda one: one, lambda one: [one], lambda one: iter((one,))])
def test_one_or_many_get_the_model_and_the_params(form):
    model = fit(form(one := Counter()), epochs=2)
    assert one.model is model
    assert one.params.items() >= {"epochs": 2, "steps": 2, "verbose": 0}.items()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([Counter], r"Pass Counter\(\.\.\.\)"),
        (Counter, "class Counter"),
        ([print], "LambdaCallback"),
        ("early", "got 'early', which is not a callback"),
        ([None], "got None"),
    ],
)
def test_refuses_what_is_not_a_callback(given, message):
    with pytest.raises(TypeError, match=message):
        fit(given)


def test_built_ins_leave_batches_fused_unless_their_arguments_need_them():
    plain = [
        callbacks.History(),
        callbacks.EarlyStopping(),
        callbacks.ReduceLROnPlateau(),
        callbacks.CSVLogger("log.csv"),
        ModelCheckpoint("model"),
        TensorBoard(),
        LambdaCallback(on_epoch_end=print),
    ]
    assert slowed_by(plain) == []
    assert slowed_by(ModelCheckpoint("model", save_freq=3)) == ["train"]
    assert slowed_by(TensorBoard(update_freq="batch")) == []


def test_a_batch_hook_is_noticed_wherever_it_is_set():
    class Child(ModelCheckpoint):
        def on_train_batch_end(self, batch, logs=None):
            pass

    assert slowed_by(Child("model")) == ["train"]
    assert slowed_by(LambdaCallback(on_batch_begin=print)) == ["train"]
    assert slowed_by(LambdaCallback(on_test_batch_end=print)) == ["test"]
    assert slowed_by(LambdaCallback(on_predict_batch_begin=print)) == ["predict"]


@pytest.mark.parametrize("base", [Callback, object])
def test_the_short_batch_hook_is_called_once(base, tmp_path):
    seen = []

    class Short(base):
        def on_batch_end(self, batch, logs=None):
            seen.append(batch)

    fit(Short(), validation_data=(X, Y), checkpoint_dir=tmp_path)
    assert seen == [0, 1]
    assert slowed_by(Short()) == ["train"]


def test_states_are_matched_by_class_and_order(tmp_path):
    fit([Counter(1), callbacks.History(), Counter(2)], checkpoint_dir=tmp_path)
    later = [callbacks.EarlyStopping("loss"), Counter(), Counter(), Counter(9)]
    fit(later, epochs=2, checkpoint_dir=tmp_path)
    assert [counter.count for counter in later[1:]] == [1, 2, 9]


def test_a_state_must_be_a_dict(tmp_path):
    counter = Counter()
    counter.get_state = lambda: 3
    with pytest.raises(TypeError, match=r"Counter.get_state\(\) must return a dict, got 3"):
        fit(counter, checkpoint_dir=tmp_path)


def test_a_failing_close_does_not_keep_others_open():
    closed = []

    class Holding(Counter):
        def _close(self):
            closed.append(1 / self.count)

    with pytest.raises(ZeroDivisionError):
        fit([Holding(1), Holding(0), Holding(1)])
    assert closed == [1, 1]


def test_lambda_callback_refuses_a_mistyped_hook_and_a_value():
    with pytest.raises(TypeError, match="Did you mean 'on_epoch_end'"):
        LambdaCallback(on_epoch_ends=print)
    with pytest.raises(TypeError, match="on_train_end must be a function, got 3"):
        LambdaCallback(on_train_end=3)


@pytest.mark.parametrize("name", callbacks.__all__)
def test_every_argument_is_documented(name):
    cls = getattr(callbacks, name)
    assert [p for p in inspect.signature(cls).parameters if f"{p}:" not in cls.__doc__] == []
