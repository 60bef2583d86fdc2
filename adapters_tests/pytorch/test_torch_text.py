"""Tokenised data sets as they come, against PyTorch on one example at a time."""

import copy

import datasets
import jax
import numpy as np
import optax
import pytest
import torch
import transformers

import adapters
from adapters_tests.pytorch import architectures
from adapters_tests.pytorch.reference import RATE, assert_same_change, stepped
from adapters_tests.text.sequences import in_parts
from adapters_tests.tools import assert_close

WORDS = 20_000
LENGTHS = 70, 3, 66, 5, 9, 12, 4, 7


def examples(labels):
    random = np.random.default_rng(0)
    texts = [random.integers(3, 60, length).tolist() for length in LENGTHS]
    return [{"input_ids": t, "attention_mask": [1] * len(t), "labels": labels(t)} for t in texts]


def prompt_masked(text):
    return [-100] * (len(text) // 2) + text[len(text) // 2 :]


def alone(net, example):
    return net(**{key: torch.tensor([value]) for key, value in example.items()})


def mean_loss(data):
    def loss(net):
        counts = [np.count_nonzero(np.ravel(one["labels"]) != -100) for one in data]
        return sum(n * alone(net, one).loss for n, one in zip(counts, data, strict=True)) / sum(
            counts
        )

    return loss


LONG = {"max_position_embeddings": 75}  # Less than the longest example, rounded up.
MODELS = {
    "gpt2": lambda: (architectures.causal("gpt2", vocab_size=WORDS), prompt_masked),
    "soft_capped": lambda: (architectures.causal("gemma2", vocab_size=WORDS), prompt_masked),
    "masked": lambda: (architectures.masked("bert", vocab_size=WORDS, **LONG), prompt_masked),
    "t5": lambda: (
        architectures.translation("t5", vocab_size=WORDS, decoder_start_token_id=0),
        lambda text: text[::2],
    ),
    "roberta": lambda: (
        architectures.sentences("roberta", pad_token_id=1, **LONG),
        lambda t: t[0] % 3,
    ),
    "last_token": lambda: (architectures.sentences("gpt2", pad_token_id=2), lambda t: t[0] % 3),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_data_set_trains_as_pytorch_does_on_each_example(name):
    torch.manual_seed(0)
    (net, _), labels = MODELS[name]()
    data, model = examples(labels), adapters.Model(net, None, ["accuracy"], optax.sgd(RATE))
    with in_parts():
        history = model.fit(datasets.Dataset.from_list(data), batch_size=8, verbose=0)
        plan = model.inspect(data).plan
    theirs, loss = stepped(net, mean_loss(data))
    assert "parts of" in plan
    assert ("in chunks" in plan) == (net.config.vocab_size == WORDS)
    assert history.history["loss"] == pytest.approx([loss], rel=1e-5)
    assert_same_change(model.to_module(), theirs, net)


@pytest.fixture(scope="module")
def tagger():
    config = architectures.config("bert", num_labels=3, **LONG)
    net = transformers.AutoModelForTokenClassification.from_config(config).eval()
    data = examples(lambda text: [token % 3 for token in text])
    return net, data, adapters.Model(net)


FORMS = {
    "torch format": lambda data: datasets.Dataset.from_list(data).with_format("torch"),
    "iterable": lambda data: datasets.Dataset.from_list(data).to_iterable_dataset(),
    "transform": lambda data: datasets.Dataset.from_list(data).with_transform(copy.copy),
    "pandas": lambda data: datasets.Dataset.from_list(data).to_pandas(),
    "encoding": lambda data: transformers.BatchEncoding(datasets.Dataset.from_list(data)[:]),
    "loader": lambda data: torch.utils.data.DataLoader(data, 4, collate_fn=list),
    "torch data set": lambda data: torch.utils.data.Subset(data, range(len(data))),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_loss_and_the_logits_of_each_example(tagger, form):
    net, data, model = tagger
    with torch.no_grad():
        loss, logits = (
            float(mean_loss(data)(net)),
            [alone(net, one).logits[0].numpy() for one in data],
        )
    assert model.evaluate(FORMS[form](data), batch_size=4, verbose=0) == pytest.approx(
        {"loss": loss}
    )
    assert_close(model.predict(FORMS[form](data), batch_size=4).logits, logits)


def test_an_export_takes_any_length(tagger, tmp_path):
    net, data, _ = tagger
    (model := adapters.Model(net)).predict(data)
    model.export(tmp_path / "model.jax")
    served = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))
    for example in data[:2]:
        given = {key: np.int32([example[key]]) for key in ("input_ids", "attention_mask")}
        assert_close(served.call(given)["logits"], alone(net, example).logits.detach().numpy())


def test_token_types_from_the_tokenizer_of_a_model_that_has_none():
    net, _ = architectures.sentences("distilbert")
    data = [
        one | {"token_type_ids": [0] * len(one["input_ids"])} for one in examples(lambda _: 0)[3:]
    ]
    expected = [alone(net.eval(), one).logits[0].detach().numpy() for one in data]
    assert_close(adapters.Model(net).predict(data).logits, np.stack(expected))


def test_an_encoder_without_its_mask_is_refused(tagger):
    net, data, _ = tagger
    with pytest.raises(ValueError, match=r"Padding changes.*attention_mask"):
        adapters.Model(net, pad=0).predict({"input_ids": [one["input_ids"] for one in data]})


@pytest.mark.parametrize("key", ["labels", "attention_mask"])
def test_an_example_with_two_lengths_is_named(tagger, key):
    data = copy.deepcopy(tagger[1])
    data[4][key].pop()
    with pytest.raises(ValueError, match=rf"row 4 .* 8 (items )?in (x/{key}|y)"):
        tagger[2].evaluate(data)
