"""The mode reaches linen's inner modules, in each way that linen has to take it."""

import functools

import flax.linen as nn
import numpy as np
import pytest
from flax import nnx, struct

import adapters
from adapters_tests.backends.calls import X, assert_close, run
from adapters_tests.calling.probes import in_both_modes, model_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ONES = np.ones((6, 64), "f4")


@struct.dataclass
class Config:
    deterministic: bool = False


class Block(nn.Module):
    deterministic: bool = False

    @nn.compact
    def __call__(self, x):
        return nn.Dropout(0.5, deterministic=self.deterministic)(x)


class Taking(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        return Block(not train)(x)


class FromConfig(nn.Module):
    config: Config

    def setup(self):
        self.block = Block(self.config.deterministic)

    def __call__(self, x):
        return self.block(x)


class Inline(nn.Module):
    make: object

    @nn.compact
    def __call__(self, x):
        return self.make()(x)


@pytest.mark.parametrize(
    "module",
    [
        FromConfig(Config(True)),
        nn.Sequential([FromConfig(Config())]),
        nn.Sequential([nn.Dropout(0.5)]),
        nn.Sequential([Block(True)]),
        nn.Sequential([Taking()]),
        Inline(Block),
        Inline(Taking),
        Inline(nn.jit(Block)),
        Inline(nn.remat(Block)),
        nnx.bridge.to_linen(nnx.Dropout, 0.5),
    ],
)
def test_dropout_runs_in_training_only(module):
    assert run(module, ONES).preds.min() == 0
    assert run(module, ONES, training=False).preds.min() == 1


def test_a_flag_that_the_modules_code_or_a_partial_chooses_stays():
    class Teacher(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return Block(deterministic=True)(x)

    assert run(Teacher(), ONES).preds.min() == 1
    assert run(functools.partial(nn.Dropout(0.5), deterministic=True), ONES).preds.min() == 1
    always = Inline(lambda: nn.Dropout(0.5, deterministic=False))
    with pytest.raises(ValueError, match="still runs dropout"):
        adapters.Model(always).predict(ONES)
    assert adapters.Model(always, inference="Dropout_0").predict(ONES).min() == 1


def test_a_module_that_is_held_twice_stays_one_when_its_flags_are_set():
    shared = nn.BatchNorm(use_running_average=True)
    out = run(nn.Sequential([shared, shared]), X)
    assert list(out.params) == ["layers_0"]
    assert_close(out.states["batch_stats"]["layers_0"]["mean"], 0.99 * 0.01 * X.mean(0))


def test_a_module_may_take_its_mode_from_what_is_mutable():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            training = self.is_mutable_collection("batch_stats")
            return 0 * nn.BatchNorm(not training)(x) + training

    assert in_both_modes(Net()) == (1, 0)


def test_statistics_that_are_always_updated_predict_only_if_allowed():
    module = Inline(lambda: nn.BatchNorm(False))
    with pytest.raises(ValueError, match=r"Prediction updates.*inference='BatchNorm_0'"):
        adapters.Model(module).predict(X)
    got = adapters.Model(module, allow="batch_statistics").predict(X)
    assert_close(got, (X - X.mean(0)) / np.sqrt(X.var(0) + 1e-5))


def test_batch_norm_with_an_axis_name_sees_the_whole_batch():
    named, plain = (run(nn.BatchNorm(axis_name=name), X) for name in ("batch", None))
    assert_close(named, plain)


def test_apply_with_its_variables_is_still_a_plain_function():
    dense = nn.Dense(3)
    variables = {"params": run(dense, X).params}
    model = adapters.Model(functools.partial(dense.apply, variables))
    assert_close(model.predict(X), dense.apply(variables, X))
    assert model.params is None


class Sowing(nn.Module):
    where: tuple[str, str]
    sums: bool = False

    @nn.compact
    def __call__(self, x):
        summed = {"reduce_fn": lambda a, b: a + b, "init_fn": lambda: 0.0} if self.sums else {}
        self.sow(*self.where, 100 + 0 * x.sum(), **summed)
        return 0 * nn.Dense(1)(x)


@pytest.mark.parametrize("sums", [False, True])
def test_a_loss_that_is_sown_into_another_collection_of_losses_is_added(sums):
    model = model_of(Sowing(("aux_losses", "balance"), sums))
    assert [model.train_on_batch(X)["loss"] for _ in range(2)] == [100, 100]


@pytest.mark.parametrize(
    "module",
    [
        Sowing(("intermediates", "balance_loss")),
        nn.vmap(Sowing, variable_axes={"params": None}, split_rngs={"params": False})(
            ("losses", "balance")
        ),
    ],
)
def test_a_sown_loss_that_would_be_dropped_is_refused(module):
    with pytest.raises(ValueError, match=r"sows 'balance.*not added to the loss"):
        model_of(module).train_on_batch(X)
    assert model_of(module, allow="lost_state").train_on_batch(X)["loss"] == 0


def test_a_field_that_keeps_dropout_off_in_training_is_refused_unless_it_is_a_setting():
    class Net(nn.Module):
        noisy: bool = False
        use_dropout: bool = True

        @nn.compact
        def __call__(self, x):
            drops = self.noisy and self.use_dropout
            return nn.Dropout(0.5, deterministic=not drops)(nn.Dense(4)(x))

    with pytest.raises(ValueError, match=r"inject=\{'noisy': 'training'\}"):
        model_of(Net()).train_on_batch(X)
    model_of(Net(noisy=True, use_dropout=False)).train_on_batch(X)
