"""The examples that download a model from Hugging Face."""

import re

import numpy as np
import torch
from flax import nnx
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import adapters
from adapters_tests.docs.test_examples import run
from adapters_tests.tools import ROOT

NAME = "distilbert/distilgpt2"


def test_gpt2_in_nnx_gives_the_logits_of_pytorch(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from gpt2 import GPT2, from_pytorch

    model = adapters.Model(nnx.eval_shape(lambda: GPT2(nnx.Rngs(0))))
    model.load_weights(hf_hub_download(NAME, "model.safetensors"), rename=from_pytorch)
    text = "Objects are Python's abstraction for data. Every object has an identity and a type."
    tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(NAME)(tokens).logits.numpy()
    np.testing.assert_allclose(model.predict(tokens.numpy()), expected, atol=1e-3, rtol=0)


def test_gpt2_learns_and_saves_little(tmp_path):
    printed = run("finetune_gpt2.py", "--save", tmp_path / "tuned")
    after, before = map(float, re.search(r"(\d+\.\d) \(before tuning: (.*)\)", printed).groups())
    assert after < 0.8 * before
    assert (tmp_path / "tuned").stat().st_size < 0.02 * 81_912_576 * 4


def test_dpo_starts_at_ln_2_and_improves():
    found = re.search(r"loss: (\S+) \(before tuning: (\S+),", run("finetune_dpo.py"))
    assert float(found[1]) < float(found[2]) - 0.02
    assert found[2] == "0.6931"


def test_resnet_learns_the_digits():
    assert float(re.search(r"Held-out accuracy: (\S+)", run("finetune_resnet.py"))[1]) > 0.9
