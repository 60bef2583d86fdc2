"""Transformers models: their own loss, their files, and the features that wrap a module."""

import datasets
import jax
import numpy as np
import optax
import pytest
import torch
import transformers
from torch.nn import functional as F

import adapters
from adapters_tests.pytorch import architectures as tiny
from adapters_tests.pytorch.reference import RATE, arrays, assert_same_change, exports, stepped
from adapters_tests.tools import assert_close


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def scored(net, batch):
    """A causal model's loss and hit at each position, and the positions that count."""
    with torch.no_grad():
        logits, labels = net.eval()(**batch).logits[:, :-1], batch["labels"][:, 1:]
    losses = F.cross_entropy(logits.mT, labels, reduction="none")
    return losses.numpy(), (logits.argmax(-1) == labels).numpy(), (labels != -100).numpy()


def trained_a_little(net, batch):
    """With random weights, no prediction is a hit, shifted or not."""
    for _ in range(8):
        net, _ = stepped(net, lambda net: 4 * net(**batch).loss)
    return net


@pytest.mark.parametrize("loss", [None, "crossentropy", {"logits": "crossentropy"}])
def test_a_causal_models_logs_are_shifted_and_exact_at_any_batch_size(loss):
    net, batch = tiny.causal("gpt2")
    losses, hits, counts = scored(net := trained_a_little(net, batch), batch)
    mean, model = losses[counts].mean(), adapters.Model(net, loss, ["accuracy", "perplexity"])
    assert 0.1 < hits[counts].mean() < 1
    for size in (4, 3):
        logs = model.evaluate(arrays(batch), batch_size=size, verbose=0)
        wanted = {"loss": mean, "accuracy": hits[counts].mean(), "perplexity": np.exp(mean)}
        assert {key: logs[key] for key in wanted} == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("loss", [None, "crossentropy"])
def test_weights_for_tokens_follow_their_labels(loss):
    net, batch = tiny.causal("llama")
    losses, _, counts = scored(net := trained_a_little(net, batch), batch)
    model = adapters.Model(net, loss)
    for weights in (np.random.default_rng(0).random((4, 8)), np.arange(4.0)):
        logs = model.evaluate(arrays(batch), sample_weight=weights, batch_size=2, verbose=0)
        each = weights[:, 1:] if weights.ndim > 1 else weights[:, None]
        assert_close(logs["loss"], np.average(losses, weights=each * counts))


@pytest.mark.parametrize(
    "make",
    [lambda: tiny.causal("gpt2"), tiny.ARCHITECTURES["t5"], tiny.ARCHITECTURES["distilbert"]],
)
def test_accumulating_equals_pytorchs_large_batch(make):
    net, batch = make()
    model = adapters.Model(net, optimizer=optax.sgd(RATE), accumulate_steps=2)
    history = model.fit(arrays(batch), batch_size=2, shuffle=False, verbose=0).history
    theirs, loss = stepped(net, lambda net: net(**batch).loss)
    assert_close(history["loss"], [loss])
    assert_same_change(model.to_module(), theirs, net)


def test_class_weights_train_as_under_a_loss_by_name():
    net, batch = tiny.sentences("bert")
    models = [
        adapters.Model(net, loss, optimizer=optax.sgd(RATE)) for loss in (None, "crossentropy")
    ]
    models.append(
        adapters.Model(
            net,
            {
                "logits": lambda y_true, y_pred: optax.softmax_cross_entropy_with_integer_labels(
                    y_pred, y_true
                )
            },
            optimizer=optax.sgd(RATE),
        )
    )
    for model in models:
        model.fit(arrays(batch), class_weight={0: 9}, batch_size=2, shuffle=False, verbose=0)
    assert_close(models[0].params, models[2].params)
    assert_close(models[1].params, models[2].params)


@pytest.mark.parametrize(
    ("labels", "metric"),
    [(torch.randn(4), "mse"), (torch.eye(4)[:, :3], "binary_crossentropy")],
)
def test_regression_and_several_labels(labels, metric):
    config = tiny.config("bert", num_labels=labels[0].numel())
    net, batch = (
        transformers.BertForSequenceClassification(config),
        tiny.tokens() | {"labels": labels},
    )
    logs = adapters.Model(net, metrics=metric).evaluate(arrays(batch), batch_size=3, verbose=0)
    assert_close(logs, dict.fromkeys(["loss", metric], net(**batch).loss.item()))


def test_a_penalty_adds_to_the_own_loss_and_a_function_reads_the_outputs():
    net, batch = tiny.sentences("bert")
    own, penalty = net(**batch).loss.item(), net.classifier.weight.square().sum().item()
    decayed = adapters.Model(net, adapters.losses.L2(paths="classifier/weight", weight=1))
    assert_close(decayed.test_on_batch(arrays(batch))["loss"], own + penalty)
    doubled = adapters.Model(net, lambda y_pred: 2 * y_pred.loss + 0 * y_pred["logits"].sum())
    assert_close(doubled.test_on_batch(arrays(batch))["loss"], 2 * own)


def test_a_data_set_trains_and_pytorch_reloads_it(tmp_path):
    net, batch = tiny.sentences("bert", hidden_dropout_prob=0.1)
    columns = {name.replace("labels", "label"): [*t.tolist()] * 3 for name, t in batch.items()}
    data = datasets.Dataset.from_dict(columns | {"text": ["some words"] * 12})
    model = adapters.Model(net.eval(), metrics=["accuracy"], optimizer="adamw", sharding="data")
    with exports() as made:
        history = model.fit(data, batch_size=5, validation_data=data, epochs=2, verbose=0).history
        outputs = model.predict(data)
    assert made.call_count == 3  # Training, validation, and prediction, which has no labels.
    assert history.keys() >= {"loss", "accuracy", "val_loss", "val_accuracy"}
    assert list(outputs) == ["logits"]

    model.to_module().save_pretrained(tmp_path)
    reloaded = type(net).from_pretrained(tmp_path)
    assert not torch.equal(reloaded.classifier.weight, net.classifier.weight)
    assert_close(outputs.logits[:4], reloaded(**batch).logits.detach().numpy())


def test_predictions_are_the_same_with_labels_and_without():
    net, batch = tiny.causal("gpt2")
    model, wanted = adapters.Model(net), net.eval()(**batch).logits.detach().numpy()
    assert_close(dict(model.predict(arrays(batch), batch_size=2)), {"logits": wanted})
    assert_close(model.predict(batch["input_ids"].numpy()[:1])[0], wanted[:1])
    assert model.to_module().config.use_cache


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda b: b.update(atention_mask=b.pop("attention_mask")),
            "Did you mean 'attention_mask'",
        ),
        (lambda b: b.update(lables=b.pop("labels")), "Did you mean 'labels'"),
        (lambda b: b.update(labels=b["labels"] + 1), "got the label 3"),
        (lambda b: b.update(labels=b["labels"] * 0 - 100), "nothing to score"),
        (lambda b: b.update(input_ids=b["input_ids"] + 60), "x/input_ids holds the id"),
        (lambda b: b.pop("labels"), "needs a loss.*labels"),
    ],
)
def test_bad_data_is_refused_before_the_first_step(change, words):
    net, batch = tiny.sentences("bert")
    change(batch)
    with pytest.raises(ValueError, match=words):
        adapters.Model(net, optimizer="adamw").fit(arrays(batch))


def test_a_text_longer_than_the_table_of_positions_is_refused():
    net, _ = tiny.causal("gpt2", n_positions=6)
    model = adapters.Model(net)
    model.predict(np.ones((2, 6), int))
    with pytest.raises(ValueError, match=r"position 7.* 6 rows"):
        model.predict(np.ones((2, 8), int))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: tiny.translation("bart", encoder_layerdrop=0.1), "Set each layerdrop"),
        (lambda: tiny.sentences("deberta-v2"), "problem_type="),
        (lambda: tiny.causal("mixtral", experts_implementation="eager"), "experts_implementation="),
    ],
)
def test_a_known_obstacle_comes_with_its_way_round(make, words):
    net, batch = make()
    with pytest.raises(ValueError, match=rf"modeling_\w+\.py:\d+.*{words}"):
        adapters.Model(net, optimizer="sgd").fit(arrays(batch))


@pytest.mark.parametrize("make", [lambda: tiny.masked("bert"), lambda: tiny.causal("llama")])
def test_a_model_on_the_meta_device_loads_its_own_folder(make, tmp_path):
    net, batch = make()
    net.save_pretrained(tmp_path)
    before = torch.get_rng_state()
    with torch.device("meta"):
        model = adapters.Model(type(net)(net.config))
    model.load_weights(tmp_path)
    assert torch.equal(torch.get_rng_state(), before)
    assert_close(model.predict(arrays(batch)).logits, net.eval()(**batch).logits.detach().numpy())


def test_lora_with_remat_in_bfloat16_is_saved_small_merged_and_exported(tmp_path):
    net, batch = tiny.causal("llama")
    data = arrays(batch)

    def tuned():
        module = adapters.lora(net, ["*/q_proj/weight", "lm_head/weight"], rank=2)
        return adapters.Model(module, optimizer=optax.adam(0.03), remat=True)

    net.bfloat16()
    model, served = tuned(), tuned()
    losses = model.fit(data, epochs=10, verbose=0).history["loss"]
    assert losses[-1] < losses[0] - 0.3
    model.save(tmp_path / "small", trainable_only=True)
    served.load(tmp_path / "small")
    logits = np.float32(served.predict(data).logits)
    merged = served.to_module(dtype="float32")
    assert_close(merged(**batch).logits.detach().numpy(), logits, atol=0.05)

    served.export(tmp_path / "f")
    exported = jax.export.deserialize(bytearray((tmp_path / "f").read_bytes()))
    inputs = {name: np.int32(data[name][:3]) for name in ("input_ids", "attention_mask")}
    assert_close(np.float32(exported.call(inputs)["logits"]), logits[:3], atol=0.05)


def test_an_encoder_is_a_stage_of_a_chain_and_has_a_summary():
    encoder, batch = transformers.BertModel(tiny.config("bert")), tiny.tokens()
    head = torch.nn.Linear(16, 3)
    net = adapters.chain(body=encoder, pool=lambda out: out.last_hidden_state[:, 0], head=head)
    model, labels = adapters.Model(net, "crossentropy"), tiny.classes()["labels"]
    wanted = F.cross_entropy(head(encoder(**batch).last_hidden_state[:, 0]), labels).item()
    assert_close(model.evaluate(arrays(batch), labels.numpy(), verbose=0)["loss"], wanted)
    assert "body/encoder/layer/0/output" in model.summary().partition("(model)")[0]


def test_an_estimator_reads_the_logits():
    net, batch = tiny.sentences("bert")
    ids, labels = batch["input_ids"], batch["labels"].numpy()
    estimator = adapters.sklearn.Classifier(net, epochs=2).fit(ids.numpy(), labels)
    wanted = estimator.model_.to_module()(ids).logits.softmax(-1).detach().numpy()
    assert_close(estimator.predict_proba(ids.numpy()), wanted)


def test_a_loader_that_pads_each_batch_needs_one_export_for_each_mode():
    net, batch = tiny.causal("llama")
    shapes = (4, 8), (3, 5), (2, 7)
    batches = [{name: t[:rows, :length] for name, t in batch.items()} for rows, length in shapes]
    model, theirs = adapters.Model(net, optimizer=optax.sgd(RATE)), net
    with exports() as made:
        model.fit(batches, validation_data=batches, shuffle=False, verbose=0)
    assert made.call_count == 2
    for one in batches:
        theirs, _ = stepped(theirs, lambda net, one=one: net(**one).loss)
    assert_same_change(model.to_module(), theirs, net)
