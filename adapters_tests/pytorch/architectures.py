"""Tiny models of many architectures, each with a batch. All dropout is off."""

import torch
import transformers
from torch import nn
from torch.nn import functional as F

ROWS, LENGTH, WORDS = 4, 8, 64

# Each config takes the names among these that it has.
TINY = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "embedding_size", "emb_dim"], 16),
    **dict.fromkeys(
        ["word_embed_proj_dim", "pooler_hidden_size", "projection_dim", "embed_dim"], 16
    ),
    **dict.fromkeys(
        ["intermediate_size", "d_ff", "hidden_dim", "ffn_dim", "n_inner", "d_inner"], 24
    ),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size", "dff"], 24),
    **dict.fromkeys(
        ["num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers"], 1
    ),
    **dict.fromkeys(["decoder_layers", "num_decoder_layers", "num_key_value_heads"], 1),
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads", "num_heads"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    **{
        "head_dim": 8,
        "d_kv": 8,
        "rotary_dim": 4,
        "vocab_size": WORDS,
        "max_position_embeddings": 32,
    },
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1},
    **{"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2},
    **{"image_size": 32, "patch_size": 8},
}


def config(kind, **changes):
    cls = transformers.CONFIG_MAPPING[kind]
    own = cls().to_dict()
    small = {
        name: TINY[name] for name in own.keys() & TINY.keys() if not isinstance(own[name], list)
    }
    rates = [n for n, v in own.items() if "drop" in n and isinstance(v, float)]
    return cls(**small | dict.fromkeys(rates, 0.0) | changes)


def tokens():
    mask = (torch.arange(LENGTH) < torch.tensor([8, 5, 7, 3])[:, None]).long()
    return {"input_ids": torch.randint(3, WORDS, (ROWS, LENGTH)) * mask, "attention_mask": mask}


def classes():
    return {"labels": torch.tensor([0, 2, 1, 2])}


def causal(kind, **changes):
    batch = tokens()
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    net = transformers.AutoModelForCausalLM.from_config(config(kind, **changes))
    return net, batch | {"labels": labels}


def masked(kind, **changes):
    batch = tokens()
    labels = batch["input_ids"].masked_fill(torch.rand(ROWS, LENGTH) < 0.6, -100)
    net = transformers.AutoModelForMaskedLM.from_config(config(kind, **changes))
    return net, batch | {"labels": labels}


def sentences(kind, **changes):
    auto = transformers.AutoModelForSequenceClassification
    return auto.from_config(config(kind, num_labels=3, **changes)), tokens() | classes()


def tags(kind):
    auto, batch = transformers.AutoModelForTokenClassification, tokens()
    labels = torch.randint(3, (ROWS, LENGTH)).masked_fill(batch["attention_mask"] == 0, -100)
    return auto.from_config(config(kind, num_labels=3)), batch | {"labels": labels}


def answers(kind):
    spans = {
        "start_positions": torch.tensor([0, 1, 2, 40]),
        "end_positions": torch.tensor([3, 2, 6, 2]),
    }
    return transformers.AutoModelForQuestionAnswering.from_config(config(kind)), tokens() | spans


def targets():
    labels = torch.randint(3, WORDS, (ROWS, 5))
    labels[1, 3:] = -100
    return {"labels": labels}


def translation(kind, **changes):
    net = transformers.AutoModelForSeq2SeqLM.from_config(config(kind, **changes))
    return net, tokens() | targets()


def pixels():
    return {"pixel_values": torch.randn(ROWS, 3, 32, 32)}


def images(kind, **changes):
    auto = transformers.AutoModelForImageClassification
    return auto.from_config(config(kind, num_labels=3, **changes)), pixels() | classes()


def whisper():
    own = config("whisper", num_mel_bins=6, max_source_positions=10, max_target_positions=16)
    net = transformers.WhisperForConditionalGeneration(own)
    return net, {"input_features": torch.randn(ROWS, 6, 20)} | targets()


def wav2vec2():
    front = {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3)}
    own = config("wav2vec2", **front, num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2)
    own.update({"apply_spec_augment": False, "num_labels": 3})
    net = transformers.Wav2Vec2ForSequenceClassification(own)
    return net, {"input_values": torch.randn(ROWS, 100)} | classes()


def clip():
    text, vision = (config(f"clip_{part}_model").to_dict() for part in ("text", "vision"))
    own = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=8)

    class Contrastive(transformers.CLIPModel):
        def forward(self, input_ids, attention_mask, pixel_values):
            return super().forward(input_ids, pixel_values, attention_mask, return_loss=True)

    return Contrastive(own), tokens() | pixels()


class Scored(nn.Module):
    """A plain module with a loss, so that all models here are trained alike."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, labels):
        logits = self.net(x)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 6, padding_idx=0)
        self.rnn = kind(6, 5, num_layers=2, bidirectional=True, batch_first=True)
        self.out = nn.Linear(10, 3)

    def forward(self, x):
        return self.out(self.rnn(self.embed(x))[0].mean(1))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs):
            conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))

        self.first, self.second, self.third = block(3, 4), block(4, 8), block(8, 8)
        self.up, self.last = nn.ConvTranspose2d(16, 4, 2, stride=2), nn.Conv2d(8, 3, 1)

    def forward(self, x):
        top = self.first(x)
        middle = self.second(F.max_pool2d(top, 2))
        bottom = F.interpolate(self.third(F.avg_pool2d(middle, 2)), scale_factor=2, mode="bilinear")
        return self.last(torch.cat([top, self.up(torch.cat([middle, bottom], 1))], 1))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(WORDS, 8), nn.Linear(8, 3)
        self.body = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True), 1
        )

    def forward(self, x):
        return self.out(self.body(self.embed(x), src_key_padding_mask=x == 0)[:, 0])


def on_tokens(net):
    return Scored(net), {"x": tokens()["input_ids"]} | classes()


def normalized():
    norms = nn.utils.parametrizations
    layers = [
        norms.spectral_norm(nn.Conv1d(3, 4, 3)),
        nn.InstanceNorm1d(4, track_running_stats=True),
    ]
    layers += [nn.PReLU(), nn.Flatten(), norms.weight_norm(nn.Linear(24, 3))]
    return Scored(nn.Sequential(*layers)), {"x": torch.randn(ROWS, 3, 8)} | classes()


STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
ARCHITECTURES = {
    "bert": lambda: sentences("bert"),
    "roberta": lambda: masked("roberta"),
    "distilbert": lambda: answers("distilbert"),
    "albert": lambda: masked("albert"),
    "electra": lambda: tags("electra"),
    "deberta-v2": lambda: sentences(
        "deberta-v2",
        relative_attention=True,
        position_buckets=4,
        pos_att_type=["p2c", "c2p"],
        problem_type="single_label_classification",
    ),
    "mpnet": lambda: sentences("mpnet"),
    "modernbert": lambda: masked(
        "modernbert", num_hidden_layers=2, local_attention=4, layer_types=None
    ),
    "gpt2": lambda: causal("gpt2"),
    "gpt2 classifier": lambda: sentences("gpt2"),
    "gpt_neox": lambda: causal("gpt_neox"),
    "gptj": lambda: causal("gptj"),
    "opt": lambda: causal("opt"),
    "bloom": lambda: causal("bloom"),
    "falcon": lambda: causal("falcon", ffn_hidden_size=24),
    "llama": lambda: causal("llama"),
    "mistral": lambda: causal("mistral", sliding_window=3),
    "mixtral": lambda: causal(
        "mixtral", output_router_logits=True, hidden_size=32, intermediate_size=32
    ),
    "qwen2": lambda: causal("qwen2"),
    "qwen3": lambda: causal("qwen3"),
    "gemma2": lambda: causal("gemma2"),
    "phi3": lambda: causal("phi3"),
    "mamba": lambda: causal("mamba", state_size=4),
    "t5": lambda: translation("t5", decoder_start_token_id=0),
    "bart": lambda: translation("bart"),
    "marian": lambda: translation("marian", decoder_vocab_size=WORDS),
    "whisper": whisper,
    "wav2vec2": wav2vec2,
    "clip": clip,
    "vit": lambda: images("vit"),
    "dinov2": lambda: images("dinov2", image_size=48),
    "swin": lambda: images(
        "swin", depths=[2], num_heads=[2], window_size=2, out_features=None, out_indices=None
    ),
    "resnet": lambda: images("resnet", **STAGES),
    "convnext": lambda: images("convnext", **STAGES, num_stages=2, patch_size=4),
    "regnet": lambda: images("regnet", **STAGES, groups_width=4),
    "segformer": lambda: images(
        "segformer", **STAGES, num_encoder_blocks=2, num_attention_heads=[1, 2]
    ),
    "lstm": lambda: on_tokens(Recurrent(nn.LSTM)),
    "gru": lambda: on_tokens(Recurrent(nn.GRU)),
    "nn.TransformerEncoder": lambda: on_tokens(Encoder()),
    "u-net": lambda: (
        Scored(UNet()),
        {"x": torch.randn(2, 3, 8, 8), "labels": torch.randint(3, (2, 8, 8))},
    ),
    "spectral and weight norm": normalized,
}
