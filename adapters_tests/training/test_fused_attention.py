"""`precision=` with cuDNN's attention, as far as a CPU can show it."""

import functools

import jax
import numpy as np
import optax
import pytest
from jax.nn import dot_product_attention

import adapters
from adapters_tests import cudnn
from adapters_tests.tools import assert_close

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((2, 3, 6, 16), np.float32)
W = RANDOM.standard_normal((3, 16, 16), np.float32) / 4
MASK = np.arange(6) < np.array([6, 3, 0])[:, None]  # The last example may attend to nothing.


def attends(params, x, implementation):
    query, key, value = ((x @ w).reshape(*x.shape[:2], 2, 8) for w in params["w"])
    out = dot_product_attention(query, key, value, is_causal=True, implementation=implementation)
    return out.reshape(x.shape) + x


def asking_for(implementation, **options):
    module = functools.partial(attends, implementation=implementation)
    return adapters.Model(module, "mse", None, optax.sgd(1), params={"w": W}, **options)


def outcome(model, x=X):
    model.fit(x, Y, epochs=2, verbose=0)
    return model.predict(x)


def of_the_model(calls):
    return {str(call.dtype) for call in calls if call.shape[:2] == X.shape[:2]}


@pytest.mark.parametrize(("precision", "remat"), [("bfloat16", False), ("float16", True)])
def test_a_module_that_asks_for_cudnn_trains_as_in_float32(monkeypatch, precision, remat):
    expected, calls = outcome(asking_for("xla")), cudnn.simulated(monkeypatch)
    assert_close(outcome(asking_for("cudnn", precision=precision, remat=remat)), expected, 0.05)
    assert of_the_model(calls) == {precision}
    with pytest.raises(NotImplementedError, match="Q must be fp16"):
        asking_for("cudnn").predict(X)


def test_a_module_is_built_and_summarized_with_cudnn(monkeypatch, capsys):
    cudnn.simulated(monkeypatch)
    pair = lambda key: {"w": W}, functools.partial(attends, implementation="cudnn")
    adapters.Model(pair, precision="bfloat16").summary(X)
    assert "768" in capsys.readouterr().out


def test_a_step_lowers_to_cudnn_s_own_kernels(monkeypatch):
    cudnn.detected(monkeypatch)
    module = lambda key: {"w": W}, functools.partial(attends, implementation="cudnn")
    trainer = adapters.Trainer(module, "mse", optimizer=optax.sgd(1), precision="bfloat16")
    state = jax.eval_shape(trainer.init, jax.random.key(0), (X, Y))
    traced = jax.jit(trainer.train_step).trace(state, adapters.Batch(X, Y))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmhaSoftmaxBackward" in text
    assert "6x6xf32" not in text


def of_keras(**options):
    import keras

    keras.utils.set_random_seed(0)
    x = keras.Input(X.shape[1:])
    net = keras.Model(x, keras.layers.MultiHeadAttention(2, 8)(x, x, use_causal_mask=True))
    return adapters.Model(net, "mse", None, optax.sgd(1), **options), X


def of_torch(is_masked=True, **options):
    import torch

    class Attends(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.tensor(W))

        def forward(self, x, mask):
            query, key, value = ((x @ w).unflatten(2, (2, 8)).transpose(1, 2) for w in self.w)
            how = {"attn_mask": mask[:, None, None]} if is_masked else {"is_causal": True}
            out = torch.nn.functional.scaled_dot_product_attention(query, key, value, **how)
            return out.transpose(1, 2).flatten(2)

    return adapters.Model(Attends(), "mse", None, optax.sgd(1), **options), (X, MASK)


CHOOSERS = [
    pytest.param(of_keras, marks=pytest.mark.backend("keras"), id="keras"),
    pytest.param(of_torch, marks=pytest.mark.backend("torch"), id="masked"),
    pytest.param(
        functools.partial(of_torch, False), marks=pytest.mark.backend("torch"), id="causal"
    ),
]


@pytest.mark.parametrize("make", CHOOSERS)
def test_a_framework_that_chooses_gets_cudnn_but_exports_without(monkeypatch, tmp_path, make):
    expected, calls = outcome(*make()), cudnn.simulated(monkeypatch)
    model, x = make(precision="bfloat16")
    assert_close(outcome(model, x), expected, 0.05)
    assert of_the_model(calls) == {"bfloat16"}
    calls.clear()
    model.export(tmp_path / "model.jax")
    assert not any(jax.export.is_symbolic_dim(call.shape[0]) for call in calls)


@pytest.mark.parametrize("make", CHOOSERS[:2])
def test_a_kernel_that_gives_other_numbers_is_not_chosen(monkeypatch, make):
    expected, calls = outcome(*make()), cudnn.simulated(monkeypatch, error=1)
    assert_close(outcome(*make(precision="bfloat16")), expected, 0.05)
    assert calls and not of_the_model(calls)
