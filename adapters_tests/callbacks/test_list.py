import inspect

import pytest

from adapters import callbacks
from adapters.callbacks import Callback, LambdaCallback, ModelCheckpoint, TensorBoard
from adapters.callbacks._list import CallbackList

KINDS = ("train", "test", "predict")


class Counter(Callback):
    def __init__(self, count=0):
        self.count = count

    def get_state(self):
        return {"count": self.count}

    def set_state(self, state):
        self.count = state["count"]


def wanted(given):
    return [kind for kind in KINDS if CallbackList(given, None, {}).wants_batches(kind)]


def test_takes_none_one_or_many_and_hands_out_model_and_params():
    one = Counter()
    assert CallbackList(None, "model", {}).callbacks == []
    for given in (one, [one], (one,), iter([one])):
        assert CallbackList(given, "model", {"epochs": 2}).callbacks == [one]
    assert (one.model, one.params) == ("model", {"epochs": 2})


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
        CallbackList(given, None, {})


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
    assert wanted(plain) == []
    assert wanted(ModelCheckpoint("model", save_freq=3)) == ["train"]
    assert wanted(TensorBoard(update_freq="batch")) == []


def test_a_batch_hook_is_noticed_wherever_it_is_set():
    class Child(ModelCheckpoint):
        def on_train_batch_end(self, batch, logs=None):
            pass

    assert wanted(Child("model")) == ["train"]
    assert wanted(LambdaCallback(on_batch_begin=print)) == ["train"]
    assert wanted(LambdaCallback(on_test_batch_end=print)) == ["test"]
    assert wanted(LambdaCallback(on_predict_batch_begin=print)) == ["predict"]


@pytest.mark.parametrize("base", [Callback, object])
def test_the_short_batch_hook_is_called_once(base):
    seen = []

    class Short(base):
        def on_batch_end(self, batch, logs=None):
            seen.append(batch)

    group = CallbackList(Short(), None, {})
    group.call("on_train_batch_end", 3, {})
    group.call("on_test_batch_end", 4, {})
    group.set_state(group.get_state())
    group.close()
    assert seen == [3]
    assert wanted(Short()) == ["train"]


def test_states_are_matched_by_class_and_order():
    state = CallbackList([Counter(1), callbacks.History(), Counter(2)], None, {}).get_state()
    later = [callbacks.EarlyStopping(), Counter(), Counter(), Counter(9)]
    CallbackList(later, None, {}).set_state(state)
    assert [counter.count for counter in later[1:]] == [1, 2, 9]


def test_a_state_must_be_a_dict():
    counter = Counter()
    counter.get_state = lambda: 3
    with pytest.raises(TypeError, match=r"Counter.get_state\(\) must return a dict, got 3"):
        CallbackList(counter, None, {}).get_state()


def test_a_failing_close_does_not_keep_others_open():
    closed = []

    class Holding(Counter):
        def _close(self):
            closed.append(1 / self.count)

    with pytest.raises(ZeroDivisionError):
        CallbackList([Holding(1), Holding(0), Holding(1)], None, {}).close()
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
