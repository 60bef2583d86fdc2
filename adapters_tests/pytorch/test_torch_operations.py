"""Each operation gives PyTorch's values and gradients, with its less usual arguments too."""

# ruff: noqa: SLF001

import itertools
import math

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import adapters
from adapters.backends.torch.graph import name_of
from adapters.backends.torch.tensor_ops import OPERATIONS

torch.manual_seed(0)
# A function asks for these by name. `ties` has repeated values, and those at which slopes jump.
INPUTS = {
    "x": torch.randn(3, 4),
    "y": torch.randn(3, 4),
    "unit": torch.rand(3, 4) * 0.9 + 0.05,
    "ties": torch.tensor([[0.0, 1, -1, 1], [6, 0, 0, -3], [0, 0, 0, 0]]),
    "whole": torch.tensor([[0, 3, 1, 1], [2, 0, 3, 1], [3, 2, 1, 0]]),
    "mask": torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0]]).bool(),
    "series": torch.randn(2, 4, 7),
    "image": torch.randn(2, 4, 7, 6),
    "video": torch.randn(1, 2, 5, 4, 6),
    "kernel": torch.randn(4, 2, 3, 2),
    "four": torch.rand(4) + 0.5,
    "heads": torch.randn(2, 4, 3, 4),
}
attention = F.scaled_dot_product_attention


def each(names, arguments):
    return {name: eval(f"lambda {arguments}: torch.{name}({arguments})") for name in names.split()}


def written(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def on_diagonal(x, y):
    x = x.clone()
    x.diagonal(1).copy_(y[0, :3])
    return x


def running(x, weight, training):
    mean, variance = torch.zeros(4), torch.ones(4) * 2
    return F.batch_norm(x, mean, variance, weight, weight - 1, training, 0.3, 0.1), mean, variance


def recurrent(kind, **options):
    def call(series, image):
        layer = kind(7, 3, device="meta", **options)
        pool = image.flatten()
        shapes = {name: p.shape for name, p in layer.named_parameters()}
        weights = {
            n: pool.roll(9 * i)[: s.numel()].view(s) / 2 for i, (n, s) in enumerate(shapes.items())
        }
        count = layer.num_layers * (1 + layer.bidirectional), series.shape[not layer.batch_first]
        first = [pool[: math.prod(count) * n].view(*count, n) for n in (layer.proj_size or 3, 3)]
        given = tuple(first) if kind is nn.LSTM else first[0]
        return torch.func.functional_call(layer, weights, (series, given))

    return call


def resized(mode, *more):
    return lambda image: [F.interpolate(image, mode=mode, **one) for one in (*SIZES, *more)]


SIZES = {"size": (4, 9)}, {"scale_factor": 2}, {"scale_factor": (1.7, 0.6)}
CORNERS = {"size": (9, 4), "align_corners": True}
ROUNDINGS = None, "floor", "trunc"

# Each key names the operations that its function must come to.
CASES = {
    **each(
        "acos asin atanh log log10 log1p log2 sqrt rsqrt reciprocal erfinv lgamma digamma", "unit"
    ),
    **each("asinh atan ceil cos cosh exp exp2 expm1 floor sin sinh tan tanh trunc erf erfc", "x"),
    **each("sigmoid neg clone detach", "x"),
    **each("abs sign relu", "ties"),
    **each("atan2 remainder fmod logaddexp mul copysign", "x, y"),
    **each("eq ne lt le gt ge maximum minimum logical_and logical_or logical_xor", "ties, whole"),
    "acosh": lambda unit: torch.acosh(unit + 1),
    "isinf isnan isfinite": lambda ties: [
        f(1 / ties - 1 / ties.abs()) for f in (torch.isinf, torch.isnan, torch.isfinite)
    ],
    "bitwise_and bitwise_or bitwise_xor bitwise_not logical_not": lambda whole, mask: (
        whole & 2,
        whole | mask,
        mask ^ mask[0],
        ~whole,
        ~mask,
        torch.logical_not(whole),
    ),
    "__lshift__ __rshift__": lambda whole: (whole << 2, whole >> 1),
    "add sub": lambda x, whole: (
        torch.add(x, whole, alpha=3),
        torch.sub(x, x[0], alpha=0.5),
        2 - x,
    ),
    "div": lambda x, y, whole: [
        torch.div(a, b, rounding_mode=how)
        for a, b in ((x, y), (whole - 2, -2))
        for how in ROUNDINGS
    ],
    "pow": lambda ties, unit, x, whole: (
        ties**2.0,
        unit**x,
        2**x,
        whole**2,
        unit**-0.5,
        1.5**whole,
    ),
    "round": lambda x, ties: (x.round(decimals=1), (ties / 2).round()),
    "clamp": lambda ties, x, unit: (
        ties.clamp(0, 1),
        ties.clamp(max=0),
        x.clamp(-unit, unit),
        x.clamp(1, 0),
    ),
    "where masked_fill": lambda mask, x: (torch.where(mask, x, 2), x.masked_fill(mask[0], -9.0)),
    "_to_copy": lambda x: (x.long(), x.bool(), x.bfloat16().float()),
    "copy slice_scatter": lambda x, y: written(x, (slice(None), slice(1, None, 2)), y[:, :1]),
    "select_scatter": lambda x, y: written(x, (..., -1), y[:, 0]),
    "diagonal diagonal_scatter": lambda x, y, video: (on_diagonal(x, y), video.diagonal(-1, 4, 2)),
    "alias": lambda x: x[...] + torch.tensor([1.0, 2, 3, 4]),
    "_local_scalar_dense": lambda x: x * x[0, 0].item(),
    "complex polar view_as_real view_as_complex _conj": lambda x, y, unit: torch.view_as_real(
        torch.complex(x, y).conj()
        * torch.polar(unit, y)
        * torch.view_as_complex(x.view(3, 2, 2))[:, :1]
    ),
    "_fft_r2c _fft_c2r _fft_c2c": lambda series: (
        torch.fft.rfft(series, norm="ortho").abs(),
        torch.fft.irfft2(torch.fft.rfft2(series)[..., :3], s=(4, 7)),
        torch.fft.ifft(torch.fft.fft(series, dim=1).square(), norm="forward").imag,
    ),
    "arange": lambda x: (
        torch.arange(x.shape[1]),
        torch.arange(7, -1, -3),
        torch.arange(0.1, 1, 0.25),
    ),
    "full full_like scalar_tensor": lambda x, mask: (
        x.new_full((2,), 3),
        torch.full_like(x, 2.7, dtype=torch.int32),
        torch.where(mask, 1.0, 2.0),
    ),
    "empty empty_strided empty_permuted": lambda x: [
        torch.cat([one[:0], x])
        for one in (torch.empty(3, 4), torch.empty_strided((3, 4), (4, 1)), torch.empty_like(x))
    ],
    "one_hot": lambda whole: F.one_hot(whole, 5),
    "view permute unsqueeze squeeze expand sym_size": lambda x, video: (
        x.T.reshape(x.shape[0] * 2, -1),
        x[:, None].expand(2, -1, 5, -1),
        video.squeeze(),
        video.squeeze((0, 1)),
    ),
    "select slice": lambda x: (x[-1], x[:, -3:-1], x[::2, 1:99], x[2:1]),
    "flip roll repeat": lambda x: (
        x.flip(0, -1),
        x.roll(5),
        x.roll((1, -1), (0, 1)),
        x.repeat(2, 1, 3),
    ),
    "tril triu": lambda image, mask: (image.tril(-1), mask.triu(1)),
    "cat split_with_sizes": lambda x, whole: (
        torch.cat([x, torch.tensor([]), whole], -1),
        x.split(3, -1),
    ),
    "unfold": lambda series: (series.unfold(-1, 3, 2), series.unfold(1, 2, 1)),
    "constant_pad_nd": lambda image: F.pad(image, (1, -2, 0, 3), value=2.5),
    "index_select gather": lambda x, whole: (
        x.index_select(-1, whole[0]),
        x.gather(1, whole[:2, :3]),
    ),
    "index": lambda image, whole: (
        image[:, whole - 2],
        image[whole % 2, :, whole],
        image[:, whole, whole[0]],
    ),
    "index_put": lambda x, y, mask, whole: (
        written(x, mask, 2.0),
        written(x, mask[:, 0], y[0]),
        written(x, (slice(None), whole[2, :2]), y[:, 2:]),
        x.index_put((whole[0] - 2,), y[0], accumulate=True),
        x.index_put((mask,), y[0], accumulate=True),
    ),
    "masked_scatter": lambda x, y, mask: (x.masked_scatter(mask, y), x.masked_scatter(mask[0], y)),
    "scatter scatter_add": lambda x, y, whole: (
        x.scatter(1, whole[1:], y[1:]),
        x.scatter(1, whole, y[:, :1].expand(3, 4)),
        x.scatter(-1, whole[:, :2], 5.0),
        x.scatter_add(1, whole, y),
    ),
    "scatter_reduce": lambda x, y, whole: [
        x.scatter_reduce(1, whole, y, how, include_self=own)
        for how in ("sum", "mean", "amax", "amin")
        for own in (True, False)
    ],
    "sum mean prod any": lambda image, mask, ties: (
        image.sum((0, -1), True),
        mask.sum(1),
        mask.sum(dtype=torch.float),
        image.mean(),
        ties.prod(1),
        mask.any(0),
        mask.all(),
    ),
    "amax amin max min argmax argmin": lambda ties: (
        ties.amax(1),
        ties.amin((0, 1), True),
        ties.max(),
        ties.max(1, True),
        ties.min(0),
        ties.argmax(),
        ties.argmin(1, True),
    ),
    "logsumexp logcumsumexp": lambda x: (x.logsumexp(0, True), x.logcumsumexp(-1)),
    "cumsum cumprod": lambda mask, ties: (mask.cumsum(-1), ties.cumsum(0), ties.cumprod(1)),
    "cummax cummin": lambda ties: (ties.cummax(1), ties.cummin(0)),
    "var std var_mean std_mean": lambda ties, x: (
        x.var(),
        x.var(0, False, True),
        ties.std(1),
        x.std((0, 1), correction=2),
        torch.var_mean(x, 1, keepdim=True),
        torch.std_mean(x, unbiased=False),
    ),
    "linalg_vector_norm": lambda ties, x: [
        *(torch.linalg.vector_norm(ties, order, 1) for order in (2, 1, 0, 3)),
        x.norm(math.inf, 0, True),
        F.normalize(ties),
    ],
    "_cdist_forward": lambda x, y: (torch.cdist(x, y), torch.cdist(x, x, 1)),
    "sort topk": lambda ties, x: (
        ties.sort(stable=True, descending=True),
        x.sort(0),
        x.topk(2, 0),
        x.topk(3, largest=False),
    ),
    "bucketize searchsorted": lambda ties, whole: (
        torch.bucketize(ties, torch.arange(3.0)),
        torch.bucketize(whole, torch.arange(3), right=True),
        torch.searchsorted(torch.arange(3.0), ties, side="right"),
        torch.searchsorted(whole.sort()[0], whole),
    ),
    "histc": lambda whole, x: (whole.float().histc(4, 0, 3), x.detach().histc(3)),
    "matmul mm bmm": lambda x, y, series, four: (
        x @ series,
        four @ y.T,
        x.mm(y.T),
        series.bmm(series.mT),
    ),
    "addmm": lambda x, y, unit: (
        torch.addmm(unit[:, 0], x, y.T, beta=2, alpha=3),
        torch.addmm(x[:, :3] / 0, x, y.T, beta=0)[0].detach(),
    ),
    "_grouped_mm": lambda image: (
        torch._grouped_mm(
            image.flatten()[:48].view(6, 8).bfloat16(),
            image.flatten()[:192].view(3, 8, 8).bfloat16(),
            torch.tensor([2, 2, 6]).int(),
        )
        .detach()
        .float()
        .round()
    ),
    "linear": lambda series, x, four: (F.linear(series.mT, x, four[:3]), F.linear(four, x)),
    "embedding": lambda whole, x: (
        F.embedding(whole, x.T, padding_idx=-3),
        F.embedding(whole, x.T),
    ),
    "embedding_bag": lambda whole, x, unit: (
        F.embedding_bag(whole, x.T, mode="max"),
        F.embedding_bag(
            whole[0], x.T, whole[1, 1:3].sort()[0], mode="sum", per_sample_weights=unit[0]
        ),
        F.embedding_bag(
            whole[0], x.T, torch.tensor([0, 0, 1, 4]), include_last_offset=True, padding_idx=3
        ),
    ),
    "bilinear": lambda x, y, heads, four: F.bilinear(x, y[:, :3], heads[..., 0], four[:2]),
    "silu gelu log_sigmoid": lambda x: (
        F.silu(x),
        F.gelu(x),
        F.gelu(x, approximate="tanh"),
        F.logsigmoid(30 * x),
    ),
    "leaky_relu hardtanh elu": lambda ties: (
        F.leaky_relu(ties, 0.3),
        F.relu6(ties),
        F.hardtanh(ties),
        F.selu(ties),
        F.elu(ties, 2),
    ),
    "softplus": lambda x: F.softplus(x, 3, 2),
    "_softmax _log_softmax": lambda image: (
        image.softmax(1),
        image.bfloat16().log_softmax(-2, torch.float).detach(),
    ),
    "convolution": lambda image, kernel, four, series, video: (
        F.conv2d(image, kernel, four, (2, 1), (1, 2), (1, 2), 2),
        F.conv2d(image, kernel[:, :1], four, (2, 1), (1, 2), (1, 2), 4),
        F.conv2d(image[:, :2], kernel[:, :1], groups=2),
        F.conv2d(image[0, :2], kernel, padding="same"),
        F.conv_transpose2d(image, kernel, four, (2, 3), (1, 0), (1, 2), 2, (2, 1)),
        F.conv1d(series, kernel.view(4, 4, 3), stride=3),
        F.conv_transpose1d(series, kernel[..., 0], stride=2, padding=3),
        F.conv3d(video, kernel.view(2, 2, 2, 3, 2), padding=1),
    ),
    "scaled_dot_product_attention": lambda heads, mask, x: (
        attention(heads, heads.cos(), heads.sin(), mask[:, :3]),
        attention(
            heads, heads.cos(), heads, x[:, :3].masked_fill(~mask[:, :3], -math.inf), scale=2
        ),
        attention(heads[:, :, :2], heads[:, :2], heads[:, 2:], is_causal=True, enable_gqa=True),
    ),
    "adapters::recurrent": recurrent(nn.LSTM, num_layers=2, bidirectional=True, proj_size=2),
    "adapters::recurrent tanh": lambda series, image: [
        recurrent(nn.GRU, bias=False, batch_first=True)(series.tanh(), image),
        recurrent(nn.GRU, num_layers=2)(series, image),
        recurrent(nn.RNN)(series, image),
        recurrent(nn.RNN, nonlinearity="relu", bidirectional=True)(series, image),
    ],
    "layer_norm group_norm": lambda image, four, x: (
        F.layer_norm(image, (7, 6), eps=0.1),
        F.layer_norm(x, (4,), four, -four),
        F.group_norm(image, 2, four, None, 0.1),
        F.rms_norm(x, (4,), four),
    ),
    "_native_batch_norm_legit_functional": lambda series, x, four: (
        running(series, four, True),
        running(x, four, True),
    ),
    "_native_batch_norm_legit_no_training": lambda image, four: running(image, four, False),
    "_native_batch_norm_legit": lambda image, four: (
        F.batch_norm(image, None, None, training=True),
        F.instance_norm(image, weight=four),
    ),
    "max_pool2d max_pool3d": lambda image, video, series: (
        F.max_pool2d(image.round(), 3, 2, 1),
        F.max_pool2d(image, (2, 3), ceil_mode=True),
        F.max_pool2d(image[0], 2, 1, 1, 2),
        F.max_pool2d(image, 2, 3, 1, ceil_mode=True),
        F.max_pool3d(video, 2),
        F.max_pool1d(series, 3, 2),
    ),
    "max_pool2d_with_indices max_pool3d_with_indices": lambda image, video: (
        F.max_pool2d(image.round(), 3, 2, 1, ceil_mode=True, return_indices=True),
        F.max_pool3d(video, 2, return_indices=True),
    ),
    "avg_pool2d avg_pool3d": lambda image, video, series: (
        F.avg_pool2d(image, 3, 2, 1, True),
        F.avg_pool2d(image, 3, 2, 1, True, False),
        F.avg_pool2d(image, 2, divisor_override=3),
        F.avg_pool3d(video, (2, 1, 3), padding=(1, 0, 1)),
        F.avg_pool1d(series, 2),
    ),
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d": lambda series, image, video: (
        F.adaptive_avg_pool1d(series, 9),
        F.adaptive_avg_pool2d(image, (3, None)),
        F.adaptive_avg_pool3d(video, 2),
    ),
    "adaptive_max_pool2d adaptive_max_pool3d": lambda image, video: (
        F.adaptive_max_pool2d(image.round(), (3, 2)),
        F.adaptive_max_pool3d(video, 1),
    ),
    "upsample_nearest2d": resized("nearest"),
    "_upsample_nearest_exact2d": resized("nearest-exact"),
    "upsample_bilinear2d _upsample_bilinear2d_aa": resized(
        "bilinear", CORNERS, SIZES[0] | {"antialias": True}
    ),
    "upsample_bicubic2d _upsample_bicubic2d_aa": resized(
        "bicubic", CORNERS, SIZES[2] | {"antialias": True}
    ),
    "upsample_nearest3d upsample_trilinear3d": lambda video: [
        F.interpolate(video, (3, 8, 5), mode=m) for m in ("nearest", "trilinear")
    ],
    "cross_entropy_loss": lambda x, y, whole, series: (
        F.cross_entropy(x, whole[:, 1], INPUTS["four"], ignore_index=0),
        F.cross_entropy(x, whole[:, 1], ignore_index=2, label_smoothing=0.2, reduction="none"),
        F.cross_entropy(x, whole[:, 1], INPUTS["four"], ignore_index=2, label_smoothing=0.2),
        F.cross_entropy(x, y.softmax(1), INPUTS["four"], label_smoothing=0.1),
        F.cross_entropy(series[..., :4], whole[:2], reduction="sum"),
        F.cross_entropy(x[0], whole[0, 1]),
    ),
    "nll_loss_nd": lambda series, whole: F.nll_loss(
        series[..., :4], whole[:2], INPUTS["four"], ignore_index=1
    ),
    "binary_cross_entropy_with_logits": lambda x, unit, four: F.binary_cross_entropy_with_logits(
        9 * x, unit, unit[0].detach(), pos_weight=four.detach()
    ),
    "mse_loss": lambda x, y: [F.mse_loss(x, y, reduction=how) for how in ("none", "sum", "mean")],
}

# For each draw: its function of 20,000 zeros, and its mean and standard deviation.
DRAWS = {
    "rand": (lambda x: torch.rand(x.shape), 0.5, 12**-0.5),
    "rand_like": (torch.rand_like, 0.5, 12**-0.5),
    "randn": (lambda x: torch.randn(x.shape), 0, 1),
    "randn_like": (torch.randn_like, 0, 1),
    "randint": (lambda x: torch.randint(2, 4, x.shape), 2.5, 0.5),
    "randperm": (lambda x: torch.randperm(x.shape[0]) / x.shape[0], 0.5, 12**-0.5),
    "uniform": (lambda x: x.uniform_(-1, 3), 1, 4 * 12**-0.5),
    "exponential": (lambda x: x.exponential_(2), 0.5, 0.5),
    "normal": (lambda x: torch.normal(x + 1, 2), 1, 2),
    "normal_functional": (lambda x: x.normal_(3, 0.5), 3, 0.5),
    "bernoulli": (lambda x: torch.bernoulli(x + 0.2) + x.bernoulli_(0.1), 0.3, 0.5),
    "native_dropout": (lambda x: F.dropout(x + 1, 0.2), 1, 0.5),
    "scaled_dot_product_attention": (
        lambda x: attention(*[x.view(-1, 1, 1) + 1] * 3, dropout_p=0.2),
        1,
        0.5,
    ),
}


class Calls(nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f = f

    def forward(self, *inputs):
        return torch.utils._pytree.tree_leaves(self.f(*inputs))


def operations_of(adapter):
    [[(_, exported)]] = adapter._exports.values()
    return set(map(name_of, exported.graph.steps))


def test_every_operation_has_a_case():
    # Mixtral, among the architectures, has the one that Transformers defines.
    named = {*" ".join([*CASES, *DRAWS]).split(), "transformers::grouped_mm_fallback"}
    assert not OPERATIONS.keys() - named


@pytest.mark.parametrize("names", CASES)
def test_values_and_gradients_equal_pytorchs(names):
    module, code = Calls(CASES[names]), CASES[names].__code__
    given = [INPUTS[name].clone() for name in code.co_varnames[: code.co_argcount]]
    floats = {at: t.requires_grad_() for at, t in enumerate(given) if t.is_floating_point()}
    wanted, adapter = module(*given), adapters.adapt(module)
    factors = {at: torch.randn_like(t) for at, t in enumerate(wanted) if t.requires_grad}
    arrays = [tensor.detach().numpy() for tensor in given]

    def total(floats):
        inputs = (floats.get(at, array) for at, array in enumerate(arrays))
        outputs = adapter.apply(None, None, True, jax.random.key(0))(*inputs).preds
        return sum((outputs[at] * t.numpy()).sum() for at, t in factors.items()) + 0.0, outputs

    grads, outputs = jax.jit(jax.grad(total, has_aux=True))({at: arrays[at] for at in floats})
    assert set(names.split()) <= operations_of(adapter)
    for at, (ours, theirs) in enumerate(zip(outputs, wanted, strict=True)):
        theirs = jax.numpy.asarray(theirs.detach().numpy())
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5, err_msg=f"output {at}", strict=True)
    torch.autograd.backward([wanted[at] for at in factors], [*factors.values()])
    for at, tensor in floats.items():
        np.testing.assert_allclose(grads[at], 0 if tensor.grad is None else tensor.grad, 1e-4, 1e-4)


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_has_its_distribution_and_follows_the_key(name):
    f, mean, deviation = DRAWS[name]
    adapter, zeros = adapters.adapt(Calls(f)), np.zeros(20_000, "float32")
    draw = jax.jit(
        lambda seed: adapter.apply(None, None, True, jax.random.key(seed))(zeros).preds[0]
    )
    assert (draw(0) != draw(1)).any()
    assert name in operations_of(adapter)
    np.testing.assert_allclose(
        [draw(0).mean(), draw(0).std()], [mean, deviation], atol=0.04 * deviation
    )


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (
            lambda x: F.embedding(x.long(), x, scale_grad_by_freq=True),
            "embedding with scale_grad_by_freq=",
        ),
        (lambda x: x.scatter(0, x.long(), 2.0, reduce="multiply"), "scatter with reduce="),
        (lambda x: x.scatter_reduce(0, x.long(), x, "prod"), "scatter_reduce with reduce='prod'"),
        (lambda x: x.view(torch.int32), "view to another dtype"),
        (lambda x: F.adaptive_max_pool2d(x[None], 2, True), "adaptive_max_pool2d with its indices"),
    ],
)
def test_an_argument_that_is_not_honoured_is_an_error(f, words):
    with pytest.raises(
        ValueError, match=rf"{words}.*test_torch_operations.py|{words}.*translation"
    ):
        adapters.Model(Calls(f)).predict_on_batch(np.zeros((3, 4), "float32"))


@pytest.mark.parametrize("place", [4, -1])
@pytest.mark.parametrize(
    "f",
    [
        lambda x, at: F.embedding(at + 0, x),
        lambda x, at: x.gather(0, at[:, None]),
        lambda x, at: x.index_select(0, at),
        lambda x, at: x.scatter_add(0, at[:, None], x),
        lambda x, at: F.cross_entropy(x, at),
    ],
)
def test_an_index_that_pytorch_refuses_gives_nan(f, place):
    call = adapters.adapt(Calls(f)).apply(None, None, False, jax.random.key(0))
    assert np.isnan(call(np.ones((4, 4), "float32"), np.array([0, 1, 2, place])).preds[0]).any()


def test_dropout_masks_are_independent_across_places_layers_and_keys():
    adapter = adapters.adapt(Calls(lambda x: [F.dropout(x, 0.5) for _ in range(2)]))
    draw = jax.jit(lambda key: adapter.apply(None, None, True, key)(np.ones((512, 512))).preds)
    masks = [np.array(mask) - 1 for seed in (0, 1) for mask in draw(jax.random.key(seed))]
    for first, second in itertools.combinations_with_replacement(masks, 2):
        # The correlation at every shift, in standard deviations.
        found = np.fft.ifft2(np.fft.fft2(first) * np.fft.fft2(second).conj()).real.ravel() / 512
        assert np.abs(found[first is second :]).max() < 6
