import jax
import optax
from flax import nnx

import adapters
from adapters_tests.tools import same_bits
from adapters_tests.tuning.merged_form import check
from adapters_tests.tuning.ties import IDS, check_tied


class Tied(nnx.Module):
    def __init__(self):
        self.wte = nnx.Embed(4, 4, rngs=nnx.Rngs(0))
        self.head = self.wte

    def __call__(self, ids):
        return self.head.attend(self.wte(ids))


class Stack(nnx.Module):
    def __init__(self):
        @nnx.vmap
        def block(key):
            return nnx.MultiHeadAttention(2, 6, 14, decode=False, rngs=nnx.Rngs(key))

        self.blocks = block(jax.random.split(jax.random.key(0), 3))

    def __call__(self, x):
        @nnx.scan(in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        @nnx.remat
        def run(block, x):
            return x + block(x)

        return run(self.blocks, x)


def test_a_shared_layer_answers_to_both_names():
    check_tied(Tied(), ["head/embedding", "wte/embedding"], IDS)


def test_attention_under_scan_and_remat_has_factors_for_each_layer():
    x = jax.random.normal(jax.random.key(1), (5, 11, 6))
    shapes = check(Stack(), x, ["*/query/kernel", "*/out/kernel"])
    assert list(shapes.values()) == [(3, 14, 2), (3, 2, 6), (3, 6, 2), (3, 2, 14)]


def test_a_loss_that_calls_the_module_shows_the_shapes_of_the_factors(tmp_path):
    def tuned():
        net = nnx.LinearGeneral(6, (2, 3), rngs=nnx.Rngs(0))
        loss = lambda module, batch: module(batch["a"]) ** 2  # noqa: E731
        return adapters.Model(adapters.lora(net, "kernel", rank=1), loss, optimizer=optax.sgd(0.1))

    model, loaded, shown = tuned(), tuned(), tuned()
    model.train_on_batch({"a": jax.numpy.ones((5, 6))})
    model.save(tmp_path / "small", trainable_only=True)
    loaded.load(tmp_path / "small")
    shown.init(jax.numpy.ones((5, 6)))
    assert same_bits(loaded.params, model.params)
    assert {one.params["kernel/lora_b"].shape for one in (model, loaded, shown)} == {(1, 6)}
