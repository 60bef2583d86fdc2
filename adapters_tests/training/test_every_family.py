"""What must hold for each kind of model."""

from fnmatch import fnmatch

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import adapters
from adapters.callbacks import EarlyStopping, LambdaCallback
from adapters_tests.tools import (
    Crash,
    CrashAt,
    assert_close,
    batches,
    by_path,
    classifier,
    equations,
    leaves,
    points,
    same_bits,
    weights,
)
from adapters_tests.zoo import by_batch

X, Y = points(40)


@pytest.mark.essential
def test_fit_equals_a_hand_written_loop(family):
    model = classifier(family)
    model.init(X)
    start = model.params, model.states
    model.fit(X, Y, batch_size=16, epochs=2, shuffle=False, verbose=0)

    # The arrays that were read before fit are still alive, or this would raise.
    by_hand = family.hand_written(*start, batches(X, Y) * 2, optax.adam(0.01))
    predictions = model.predict(X, batch_size=40)
    assert model.step == 6 and not same_bits(start[1], model.states)
    assert_close(predictions, by_hand(X))
    assert_close(predictions, family.call_native(model.to_module(), X))


@pytest.mark.costly
def test_only_training_moves_the_statistics(family):
    model, far = classifier(family), X[:16] + 100
    reference = classifier(family)
    reference.init(X[:16])
    model.summary(far)
    model.init(far)
    model.evaluate(far, Y[:16], verbose=0)
    model.predict(far)
    assert same_bits(model.states, reference.states)


@pytest.mark.costly
def test_dropout_masks_never_repeat_and_predict_has_none(family):
    masks = []

    def loss(y_pred):
        jax.debug.callback(lambda rows: masks.extend(map(bytes, np.asarray(rows) > 0)), y_pred)
        return y_pred.mean()

    scale = (lambda key: jnp.ones(())), (lambda w, x: w * x)
    module = adapters.chain(drop=family.dropper(), scale=scale)
    model, ones = adapters.Model(module, loss, optimizer=optax.sgd(0.0)), np.ones((8, 64), "f4")
    for _ in range(2):
        model.fit(ones, batch_size=4, epochs=2, verbose=0)
    jax.effects_barrier()
    assert len(masks) == len(set(masks)) == 32
    np.testing.assert_array_equal(model.predict(ones), ones)


@pytest.mark.costly
def test_added_losses_and_metrics_count_by_row_weight(family):
    w = np.linspace(0, 2, 40, dtype="f4")
    model = adapters.Model(family.reporter(), optimizer=optax.sgd(0.05), remat=True)
    out = model.predict(X, batch_size=40)
    logs = model.evaluate(X, sample_weight=w, batch_size=20, verbose=0)
    activity = np.average((out**2).mean(1), weights=w)
    size = np.average(np.abs(out).mean(1), weights=w)
    assert logs == pytest.approx({"loss": activity, "activity": activity, "size": size}, rel=1e-5)
    history = model.fit(X, batch_size=20, epochs=3, verbose=0).history
    assert history["activity"][-1] < history["activity"][0]


@pytest.mark.bits
@pytest.mark.costly
def test_frozen_layers_keep_their_bits_under_weight_decay(family, tmp_path):
    options = {"optimizer": optax.adamw(0.1, weight_decay=0.5), "freeze": family.BODY}
    model = classifier(family, **options, allow=by_batch(family))
    model.init(X)
    params, states = by_path(model.params), model.states
    model.fit(X, Y, batch_size=20, verbose=0)
    frozen = {
        path for path in params if any(fnmatch(f"{path}/", f"{glob}/*") for glob in family.BODY)
    }
    kept = {path for path, leaf in by_path(model.params).items() if same_bits(leaf, params[path])}
    assert kept == frozen and len(params) - len(frozen) == 2
    assert leaves(states) and same_bits(states, model.states)
    model.save(tmp_path / "f")
    moments = [name for name in load_file(tmp_path / "f") if name.startswith("opt_state/")]
    assert len(moments) == 1 + 2 * 2  # A count, and two for each weight of the last layer.

    model.freeze = None
    model.fit(X, Y, batch_size=20, verbose=0)
    assert not any(same_bits(leaf, params[path]) for path, leaf in by_path(model.params).items())
    assert not same_bits(states, model.states)


@pytest.mark.costly
def test_the_average_follows_its_formula_over_two_fits(family):
    model = classifier(family, ema=0.8)
    model.init(X)
    expected = model.params
    for _ in range(2):
        model.fit(X, Y, batch_size=40, verbose=0)
        expected = jax.tree.map(lambda a, p: 0.8 * a + 0.2 * p, expected, model.params)
    raw = model.params
    assert_close(model.ema_params, expected, 1e-6)
    assert_close(model.predict(X, batch_size=40), family.call_native(model.to_module(), X))
    by_hand = family.hand_written(expected, model.states, [], optax.sgd(0))
    assert_close(model.predict(X, batch_size=40), by_hand(X))
    assert same_bits(raw, model.params) and not same_bits(raw, expected)


@pytest.mark.costly
def test_accumulating_gives_the_update_of_one_large_batch(family):
    x, y = points(100)
    w = np.random.default_rng(1).uniform(0, 3, 100).astype("f4")

    def trained(batch_size, **options):
        model = adapters.Model(family.reporter(), "crossentropy", None, optax.sgd(0.5), **options)
        model.fit(x, y, sample_weight=w, batch_size=batch_size, verbose=0)
        assert model.step == 1
        return model.params

    assert_close(trained(32, accumulate_steps=4), trained(100), 1e-6)


@pytest.mark.costly
def test_the_best_epoch_is_restored_without_an_early_stop(family):
    model, seen = classifier(family, ema=0.5), []

    def record(epoch, logs):
        logs["val_loss"] = [3, 1, 2][epoch]
        seen.append(weights(model)[:3])

    stopper = EarlyStopping(patience=5, restore_best_weights=True)
    callbacks = [LambdaCallback(on_epoch_end=record), stopper]
    model.fit(X, Y, batch_size=40, epochs=3, verbose=0, callbacks=callbacks)
    assert same_bits(weights(model)[:3], seen[1])
    assert not any(map(same_bits, seen[1], seen[2]))


def traced_step(family, **options):
    trainer = adapters.Trainer(
        family.classifier(0.5), "crossentropy", None, optax.sgd(1), **options
    )
    state = jax.eval_shape(trainer.init, jax.random.key(0), (X, Y))
    return trainer, state, jax.make_jaxpr(trainer.train_step)(state, (X, Y))


def products(jaxpr):
    return [e for e, _ in equations(jaxpr) if e.primitive.name == "dot_general"]


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_matrix_products_are_16_bit_and_the_rest_is_not(family, precision):
    trainer, state, jaxpr = traced_step(family, precision=precision)
    both = products(jaxpr) + products(jax.make_jaxpr(trainer.predict_step)(state, X))
    assert len(both) >= 7
    assert {str(operand.aval.dtype) for e in both for operand in e.invars} == {precision}
    new, logs = jax.eval_shape(trainer.train_step, state, (X, Y))
    assert {leaf.dtype for leaf in jax.tree.leaves((new.params, logs))} == {np.dtype("f4")}


@pytest.mark.costly
def test_remat_recomputes_the_forward_pass(family, request):
    if family.__name__.endswith("equinox"):
        why = "The cheapest cut follows the first product, so only what lies after it is redone."
        request.applymarker(pytest.mark.xfail(reason=why, strict=True))
    plain, again = (len(products(traced_step(family, remat=on)[2])) for on in (False, True))
    assert again > plain


@pytest.mark.costly
def test_every_option_at_once_resumes_exactly(family, tmp_path):
    def run(**arguments):
        model = classifier(
            family,
            dropout=0.3,
            freeze=family.BODY[0],
            ema=lambda step: 0.9 - 0.5 / (step + 1),
            accumulate_steps=2,
            precision="float16",
            remat=True,
            on_nonfinite="skip",
        )
        history = model.fit(X, Y, batch_size=8, epochs=3, verbose=0, **arguments)
        return weights(model), history.history

    resumable = {"checkpoint_dir": tmp_path, "checkpoint_every": 1}
    with pytest.raises(Crash):
        run(callbacks=[CrashAt(1, 3)], **resumable)  # With half an update accumulated.
    (resumed, history), (unbroken, expected) = run(**resumable), run()
    assert same_bits(resumed, unbroken) and history == expected and resumed[3] == 9
