"""`copy.deepcopy` and pickles of a `Model`."""

import copy
import functools
import inspect
import pickle
import pickletools
import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters import nn
from adapters_tests.tools import (
    assert_close,
    classifier,
    linear,
    points,
    same_bits,
    start_child,
    weights,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, Y = points()


def pickled(model):
    return pickle.loads(pickle.dumps(model))


def cloudpickled(model):
    return pickle.loads(pytest.importorskip("cloudpickle").dumps(model))


ENTRY = {"adapters._model.pickling"}
"""Where the function that opens a pickle lies, in every release."""


def private_names(data):
    """The texts in a pickle, and in the pickles within it, that name a private module of ours."""
    found = set()
    for _, value, _ in pickletools.genops(data):
        if isinstance(value, bytes) and value.startswith(b"\x80\x05\x95"):
            found |= private_names(value)
        elif isinstance(value, str) and re.match(r"adapters(\.\w+)*\.(_|backends)", value):
            found.add(value)
    return found


def start_momentum(params):
    return jax.tree.map(jnp.zeros_like, params)


def momentum(grads, state, params=None):
    state = jax.tree.map(lambda old, new: 0.9 * old + new, state, grads)
    return jax.tree.map(lambda speed: -0.01 * speed, state), state


MOMENTUM = optax.GradientTransformation(start_momentum, momentum)
"""Unlike Optax's own, this one pickles without cloudpickle."""


def fit(model):
    return model.fit(X, Y, batch_size=8, verbose=0).history


def outcome(model):
    return fit(model), weights(model), model.opt_state, model.predict(X)


def assert_carries_on_alike(model, way):
    """The original trains first, and so donates whatever arrays it takes for its own."""
    other, before = way(model), jax.tree.map(np.array, weights(model))
    expected = outcome(model)
    assert same_bits(weights(other), before)
    assert same_bits(outcome(other), expected)
    assert same_bits(weights(model), expected[1])


@pytest.mark.parametrize("way", [copy.deepcopy, cloudpickled])
@pytest.mark.costly
def test_a_copy_trains_on_as_the_original_does(family, way):
    model = classifier(family, 0.3, ema=0.9, freeze=family.BODY[0])
    fit(model)
    assert_carries_on_alike(model, way)


@pytest.mark.costly
def test_an_unpickled_model_gives_its_module_back_before_any_call(family):
    model = classifier(family)
    model.init(X)
    module = cloudpickled(model).to_module()
    assert_close(family.call_native(module, X), model.predict(X))


@pytest.mark.costly
def test_a_copy_from_before_building_builds_the_same_weights(family):
    assert_carries_on_alike(classifier(family, 0.3, seed=3), cloudpickled)


@pytest.mark.costly
def test_a_model_pickles_if_its_module_does(family):
    for name, case in family.CASES.items():
        module, inputs = case()
        if isinstance(module, adapters.metrics.Metric):
            continue
        model = adapters.Model(module)
        preds = model.predict(inputs, seed=0)
        try:
            cloudpickled(module)
        except TypeError:  # Keras reads no layer back whose class was not registered.
            continue
        assert same_bits(pickled(model).predict(inputs, seed=0), preds), name
        assert private_names(pickle.dumps(model)) == ENTRY, name


@pytest.mark.costly
@pytest.mark.parametrize("is_built", [False, True])
def test_a_pickle_names_nothing_private(family, is_built):
    pytest.importorskip("cloudpickle")
    model = classifier(family, 0.3, ema=0.9, freeze=family.BODY[0])
    if is_built:
        fit(model)
    assert private_names(pickle.dumps(model)) == ENTRY


class Net(nn.Module):
    def __init__(self):
        self.body = nn.Sequential(nn.Linear(8), nn.BatchNorm(), jax.nn.relu, nn.Dropout(0.2))

    def call(self, x):
        return nn.Linear(3)(self.body(x))

    def noisy(self, x, z, scale=1.0, act=lambda x: x):
        return act(self.call(x + scale * jax.random.normal(z, x.shape)))


@adapters.to_module
def head(x):
    return nn.Linear(3)(x)


class Scale(adapters.Adapter):
    def init(self, rng):
        return self.apply(jnp.ones(()), None, False, rng)

    def apply(self, params, states, training, rng):
        return lambda x, noisy: adapters.OutputStates(params * x[:, :3] * noisy, params, states)


class Halving(adapters.Trainer):
    def apply_gradients(self, state, grads):
        return super().apply_gradients(state, jax.tree.map(lambda g: g / 2, grads))


def jitter(batch, rng, act=jax.nn.relu):
    return batch._replace(x=act(batch.x + jax.random.normal(rng, batch.x.shape)))


OPTIONS = {
    "step": lambda: {
        "module": Net(),
        "precision": "float16",
        "remat": jax.checkpoint_policies.dots_saveable,
        "accumulate_steps": 2,
        "trainer": Halving,
        "preprocess": jitter,
    },
    "calling": lambda: {
        "module": functools.partial(Net(), scale=0.5),
        "method": "noisy",
        "inject": {"z": "rng"},
        "inference": "*/dropout",
    },
    "wrappers": lambda: {
        "module": adapters.chain(body=adapters.lora(Net(), "*/kernel", rank=2), head=head())
    },
    "own adapter": lambda: {"module": Scale(), "inject": {"noisy": "training"}},
}


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.costly
def test_options_come_through_a_plain_pickle(name):
    model = adapters.Model(loss="crossentropy", optimizer=MOMENTUM, **OPTIONS[name]())
    model.train_on_batch(X[:8], Y[:8])  # Under accumulate_steps, its gradient still waits.
    assert_carries_on_alike(model, lambda model: pickled(copy.deepcopy(model)))
    assert private_names(pickle.dumps(model)) == ENTRY


def test_an_ensemble_trains_on_from_a_pickle_that_names_nothing_private():
    pytest.importorskip("cloudpickle")
    many = adapters.Ensemble(
        lambda seed: adapters.Model(head(), "crossentropy", None, "adam", seed=seed), seed=[1, 2]
    )
    fit(many)
    data = pickle.dumps(many)
    other = pickle.loads(data)
    assert private_names(data) == ENTRY
    assert repr(other) == repr(many)
    assert other.index(other.best("loss")) == many.index(many.best("loss"))
    assert same_bits(fit(other), fit(many))


def test_models_that_hold_each_other_pickle():
    first, second = adapters.Model(Net()), adapters.Model(Net())
    first.other, second.other = second, first
    again = pickled(first)
    assert again.other.other is again


class Locking(adapters.Model):
    def __getstate__(self):
        return super().__getstate__() | {"lock": None}

    def __setstate__(self, state):
        vars(self).update(state, lock=threading.Lock())


@pytest.mark.parametrize("way", [copy.deepcopy, pickled])
def test_a_subclass_chooses_what_is_copied(way):
    model = Locking(head())
    model.lock = threading.Lock()
    model.init(X)
    other = way(model)
    assert other.lock not in (None, model.lock)
    assert same_bits(other.params, model.params)


class Scaled(adapters.Model):
    def __init__(self, factor):
        self.factor, self.notes = factor, []
        super().__init__(Net(), self.scaled, optimizer=MOMENTUM, seed=2)
        self.seed = 2

    def scaled(self, y_pred):
        return self.factor * jnp.ones_like(y_pred)


@pytest.mark.parametrize("way", [copy.deepcopy, pickled])
def test_a_subclass_keeps_its_attributes_and_its_methods_follow_the_copy(way):
    model = Scaled(2.0)
    other = way(model)
    other.factor = 3.0
    other.notes.append("changed")
    assert type(other) is Scaled
    assert (other.test_on_batch(X)["loss"], model.factor, model.notes) == (3.0, 2.0, [])
    other.seed = 2
    with pytest.raises(AttributeError, match="seed is fixed"):
        other.seed = 3


def test_a_copy_remembers_columns_history_and_what_was_assigned():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abcd"))
    model = linear(optimizer=optax.inject_hyperparams(optax.sgd)(0.1), ema=0.5)
    model.compile(loss=["mse", "mae"], loss_weights=[1, 2])
    history = model.fit(frame, X[:, 0], epochs=2, verbose=0)
    model.learning_rate, model.use_ema = 0.25, False
    for other in (copy.deepcopy(model), cloudpickled(model)):
        assert same_bits(other.predict(frame[list("dcba")]), model.predict(X))
        assert (other.learning_rate, other.use_ema, other.step) == (0.25, False, 4)
        assert other.history is not history
        assert other.history.history == history.history
    assert other.test_on_batch(X, X[:, 1]) == model.test_on_batch(X, X[:, 1])


def test_a_callback_can_keep_a_copy_of_each_epoch():
    model, kept = linear(), []
    keep = adapters.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: kept.append(copy.deepcopy(model))
    )
    model.fit(X, X[:, 0], epochs=3, callbacks=[keep], verbose=0)
    assert [one.step for one in kept] == [2, 4, 6]
    kept[0].fit(X, X[:, 0], epochs=3, initial_epoch=1, verbose=0)
    assert same_bits(kept[0].params, model.params)


def test_a_shallow_copy_shares_the_weights():
    model = linear()
    other = copy.copy(model)
    model.train_on_batch(X, X[:, 0])
    assert other.step == 1


def affine(params, x):
    return x @ params["w"] + params["b"]


@pytest.mark.parametrize("options", [{}, {"freeze": "w", "ema": 0.5, "optimizer": MOMENTUM}])
def test_weights_are_pickled_once(options):
    params = {"w": np.ones((4, 50_000), np.float32), "b": np.zeros(1, np.float32)}
    model = adapters.Model(affine, "mse", params=params, **options)
    model.init(X)
    model.params = jax.tree.map(lambda weight: weight + 1, model.params)
    assert len(pickle.dumps(model)) < 1.1 * params["w"].nbytes


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": optax.adam(0.1)},
        {"loss": lambda y_pred: y_pred},
        {"metrics": [lambda y_pred: y_pred]},
        {"freeze": lambda path: False},
        {"preprocess": lambda batch: batch},
        {"trainer": type("Local", (adapters.Trainer,), {})},
    ],
)
def test_local_code_pickles_where_cloudpickle_is_installed(options):
    pytest.importorskip("cloudpickle")
    data = pickle.dumps(adapters.Model(Net(), **{"loss": "mse"} | options))
    assert private_names(data) == ENTRY
    assert pickle.loads(data).step == 0


def test_a_module_that_cannot_be_copied_does_not_stop_a_deep_copy():
    net = Net()
    net.lock = threading.Lock()
    assert copy.deepcopy(adapters.Model(net)).step == 0


def test_our_losses_and_metrics_pickle():
    for package in (adapters.losses, adapters.metrics):
        for cls in (getattr(package, name) for name in package.__all__):
            if cls.__name__ not in ("Loss", "Metric", "Mean"):
                parameters = inspect.signature(cls).parameters.values()
                one = cls(
                    **{p.name: UNUSUAL.get(p.name, 1) for p in parameters if p.default is p.empty}
                )
                assert repr(pickled(one)) == repr(one)
    assert pickled(adapters.losses.Huber(delta=2, weight=3))([0.0], [5.0]) == 24


UNUSUAL = {
    **{"from_logits": False, "ignore_label": 7, "label_smoothing": 0.2, "gamma": 3, "alpha": 0.4},
    **{"delta": 2, "log_input": True, "paths": "w", "weight": 3, "name": "own", "k": 2},
    **{"threshold": 0.3, "average": "micro", "multi_label": True, "num_thresholds": 9},
    **{"curve": "PR", "class_aggregation": None},
    **{"fn": max, "reduce": abs, "higher_is_better": False, "method": "generate"},
}


def test_a_models_pickle_keeps_each_argument_of_our_losses_and_metrics():
    model = adapters.Model(Net())
    model.kept = [
        cls(**{name: UNUSUAL[name] for name in inspect.signature(cls).parameters})
        for package in (adapters.losses, adapters.metrics)
        for cls in map(vars(package).get, set(package.__all__) - {"Loss", "Metric", "Mean"})
    ]
    assert private_names(pickle.dumps(model)) == ENTRY
    for old, new in zip(model.kept, pickled(model).kept, strict=True):
        assert repr(sorted(vars(new).items())) == repr(sorted(vars(old).items()))


@pytest.mark.costly
def test_a_loaded_model_goes_through_joblib_to_another_process(tmp_path):
    joblib = pytest.importorskip("joblib")
    trained, model = (adapters.Model(Net(), "crossentropy", None, MOMENTUM) for _ in range(2))
    fit(trained)
    trained.save(tmp_path / "saved")
    model.load(tmp_path / "saved")
    joblib.dump(model, tmp_path / "model")
    child = start_child("adapters_tests.training.unpickling", tmp_path)
    output = child.communicate()[0]
    assert child.returncode == 0, output
    assert same_bits(joblib.load(tmp_path / "outcome"), outcome(trained))


def test_a_module_that_is_chained_twice_stays_one():
    layer = nn.Linear(4)
    model = adapters.Model(adapters.chain(a=layer, b=layer), "crossentropy", None, MOMENTUM)
    fit(other := pickled(model))
    assert same_bits(other.params["a"], other.params["b"])


def test_a_pickle_is_written_and_read_where_no_folder_is_writable(tmp_path, monkeypatch):
    model = adapters.Model(adapters.nn.Linear(1), "mse", optimizer="sgd")
    model.fit(x := np.eye(3), x[:, :1], verbose=0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    assert_close(pickle.loads(pickle.dumps(model)).predict(x), model.predict(x))
