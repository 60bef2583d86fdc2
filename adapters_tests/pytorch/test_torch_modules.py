"""What a PyTorch module does beyond tensor operations comes out right, or is refused."""

import copy
import functools
import pickle
import random

import jax
import numpy as np
import optax
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import adapters
from adapters_tests.pytorch.reference import RATE, assert_same_change, exports, stepped, weights_of
from adapters_tests.tools import assert_close, points
from adapters_tests.zoo.torch import classifier, seeded

X, Y = points(8)
TX, TY = torch.tensor(X), torch.tensor(Y).long()


class Net(nn.Module):
    """Two layers, with `middle(self, h)` between them."""

    def __init__(self, middle, **members):
        super().__init__()
        self.first, self.last = seeded(lambda: (nn.Linear(4, 4), nn.Linear(4, 4)))
        self.register_buffer("total", torch.ones(4))
        self.middle = middle
        vars(self).update(members)

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)))


def model_of(net, **options):
    return adapters.Model(net, "crossentropy", optimizer=optax.sgd(RATE), **options)


def assert_two_steps_equal_pytorchs(net):
    model, theirs = model_of(net), net
    for _ in range(2):
        theirs, loss = stepped(theirs, lambda net: F.cross_entropy(net(TX), TY))
        assert_close(model.train_on_batch(X, Y)["loss"], loss)
    assert_same_change(model.to_module(), theirs, net)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.factor * grad, None


class Binarize(torch.autograd.Function):
    @staticmethod
    def forward(x, scale):
        return x.sign() * scale, x.argmax(1)

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.save_for_backward(inputs[0])
        ctx.mark_non_differentiable(outputs[1])

    @staticmethod
    def backward(ctx, grad, _):
        [x] = ctx.saved_tensors
        return grad.clamp(-0.01, 0.01) * (x.abs() < 1), grad * x.sign()


reverse = Reverse.apply


def made_in_the_call(self, h):
    class Doubles(Reverse):
        @staticmethod
        def backward(ctx, grad):
            return 2 * grad, None

    with torch.no_grad():
        constant = reverse(h, 1)
    return Doubles.apply(h, 1) * constant * reverse(h, 1)


def without_gradient(self, h):
    with torch.no_grad():
        other = self.last(h)
        with torch.enable_grad():
            third = h.square()
    return h.relu_() * other + third.detach() + self.first.weight.data[0]


def assigned(self, h):
    self.total = 0.5 * self.total + h.detach().mean(0)
    return h * self.total


def in_place(self, h):
    with torch.no_grad():
        self.total[:2] += h.mean(0)[:2]
    self.total.data.mul_(0.9)
    self.total.data = self.total + h.data[0]
    return h * self.total.clone()


def cached(self, h):
    if self.table is None:
        self.table = torch.arange(4.0).type_as(h)
    self.latest = h.detach()
    return h * self.table


def counted(self, h):
    self.calls += 1
    return h * self.calls


def carried(self, h):
    out, self.memory = h if self.memory is None else h + self.memory, h.detach()
    return out


def decayed(self, h):
    self.scale = 0.9 * self.scale
    return h * self.scale


def initialized_once(self, h):
    if not self.ready:
        self.total.copy_(h.detach().std(0))
        self.ready = True
    return h / self.total


def clipped(self, h):
    with torch.no_grad():
        self.first.weight.clamp_(-0.1, 0.1)
    return h


def grown(self, h):
    self.total = h.detach()
    return h


def signed(self, h):
    h.data = h.data.sign()
    return h


def hooked(self, h):
    h.register_hook(lambda grad: -grad)
    return h


RIGHT = {
    "no_grad": Net(without_gradient),
    "a decorator": Net(lambda self, h: h * torch.no_grad()(torch.tanh)(h)),
    "inference_mode": Net(lambda self, h: h * torch.inference_mode()(torch.tanh)(h).clone()),
    "a copy": Net(lambda self, h: h * h.new_tensor(h)),
    "a function that was bound early": Net(lambda self, h: reverse(h, 0.5)),
    "a function with saved tensors": Net(lambda self, h: Binarize.apply(h, self.last.bias)[0]),
    "functions in a row": Net(lambda self, h: reverse(Binarize.apply(reverse(h, 2), h)[0], 3)),
    "a function that the call defines": Net(made_in_the_call),
    "an assigned buffer": Net(assigned),
    "a buffer in place": Net(in_place),
    "a cache": Net(cached, table=None),
    "a constant": Net(lambda self, h: h * self.table, table=torch.arange(4.0)),
    "checkpoint": Net(lambda self, h: checkpoint(self.last, h, use_reentrant=False)),
    "reentrant checkpoint": Net(lambda self, h: checkpoint(self.last, h, use_reentrant=True)),
    "softmax": Net(lambda self, h: h.softmax(-1)),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("name", RIGHT)
def test_training_equals_pytorchs(name):
    assert_two_steps_equal_pytorchs(RIGHT[name])


@pytest.mark.parametrize(
    ("net", "words"),
    [
        (Net(counted, calls=0), "changes 'calls' from call to call"),
        (Net(carried, memory=None), "changes 'memory' from call to call"),
        (Net(decayed, scale=torch.ones(())), "changes 'scale' from call to call"),
        (Net(initialized_once, ready=False), "changes 'ready' from call to call"),
        (Net(lambda self, h: h * self.scale.mul_(2), scale=torch.ones(4)), "no buffer"),
        (Net(lambda self, h: h * random.random()), "random numbers from Python"),
        (Net(lambda self, h: h * np.random.rand()), "random numbers from Python"),
        (Net(lambda self, h: h * np.random.default_rng().random()), "random numbers from Python"),
        (Net(lambda self, h: h * self.own.random(), own=np.random.default_rng(0)), "changes 'own'"),
        (Net(clipped), r"writes to a parameter.*clamp_"),
        (Net(signed), r"writes to a parameter or an activation.*h\.data = "),
        (Net(lambda self, h: F.relu(h.detach(), inplace=True) + h), "writes to a parameter or an"),
        (Net(grown), "reshapes its buffer 'total'"),
        (Net(hooked), r"calls register_hook.*autograd\.Function"),
        (Net(lambda self, h: self.more[0](h), more=[nn.Linear(4, 4)]), "ModuleList"),
        (Net(lambda self, h: h if h.sum() > 0 else -h), r"branch.*_modules.py:\d+.*torch\.where"),
        (Net(lambda self, h: h * h[h > 0].mean()), r"shape depends on values.*_modules.py:\d+"),
        (Net(lambda self, h: h * h.detach().numpy().max()), "from the values in a tensor"),
        (Net(lambda self, h: nn.utils.rnn.pack_padded_sequence(h, [2, 1, 1, 1])), "padded batch"),
        (nn.Sequential(nn.BatchNorm1d(4, momentum=None)), "Give its BatchNorm layers a momentum"),
    ],
)
def test_what_cannot_be_right_gets_one_short_error(net, words, capfd):
    model = model_of(net)
    with pytest.raises(ValueError, match=words) as error:
        model.fit(X, Y, verbose=0)
    assert len(str(error.value)) < 500
    assert capfd.readouterr() == ("", "")
    assert model.step == 0


def test_allow_lets_a_counter_stay_as_it_is():
    model = adapters.Model(Net(counted, calls=0), allow="lost_state")
    assert_close(model.predict(X), Net(counted, calls=0)(TX).detach().numpy())


def test_all_missing_operations_are_listed_with_their_lines():
    class Odd(nn.Module):
        def forward(self, x):
            x = torch.special.bessel_j0(x)
            return torch.linalg.matrix_exp(x[:4])

    with pytest.raises(ValueError, match=r"bessel_j0, at .*`x = .*\n.*matrix_exp, at .*`return"):
        adapters.Model(Odd()).predict(X)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: nn.LazyLinear(3), "Call it once"),
        pytest.param(
            lambda: torch.jit.script(nn.Linear(4, 3)),
            "TorchScript",
            marks=pytest.mark.skipif(
                not hasattr(torch.jit, "script"), reason="PyTorch dropped it."
            ),
        ),
        (lambda: (net := nn.Linear(4, 3), net.register_full_backward_hook(print))[0], "hooks"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*jit.script")
def test_a_module_that_cannot_be_traced_is_refused_at_once(make, words):
    with pytest.raises(ValueError, match=words):
        adapters.Model(make())


def test_a_hard_gumbel_softmax_passes_the_soft_gradient():
    model = model_of(net := Net(lambda self, h: F.gumbel_softmax(h, hard=True)))
    model.train_on_batch(X, Y)
    assert (model.to_module().first.weight != net.first.weight).all()


def test_lambdas_and_hooks_follow_the_trained_copy():
    def make():
        net = Net(None, features={})
        net.middle = lambda _, h: net.last(h) + net.features["first"]
        net.first.register_forward_hook(lambda layer, x, out: net.features.update(first=out))
        return net

    model, theirs = model_of(make()), make()
    model.train_on_batch(X, Y)
    F.cross_entropy(theirs(TX), TY).backward()
    torch.optim.SGD(theirs.parameters(), RATE).step()
    assert_close(model.to_module()(TX).detach().numpy(), theirs(TX).detach().numpy())


def test_tied_weights_are_one_and_stay_tied():
    net = Net(lambda self, h: h.tanh())
    net.last.weight = net.first.weight
    assert_two_steps_equal_pytorchs(net)
    trained = model_of(net).to_module()
    assert trained.last.weight is trained.first.weight


def test_a_layer_that_two_stages_share_trains_as_one():
    shared = nn.Linear(4, 4)
    model = model_of(adapters.chain(a=nn.Sequential(shared, nn.Tanh()), b=shared))
    model = pickle.loads(pickle.dumps(model))
    model.train_on_batch(X, Y)
    theirs, _ = stepped(shared, lambda net: F.cross_entropy(net(net(TX).tanh()), TY))
    assert_same_change(model.to_module().stages["b"], theirs, shared)


def test_requires_grad_freezes_params_but_not_statistics_and_is_followed():
    net = classifier()
    net.hidden.requires_grad_(False), net.norm.requires_grad_(False)
    assert_two_steps_equal_pytorchs(net)

    model = adapters.Model(net, "crossentropy", optimizer=optax.adamw(0.1, weight_decay=0.5))
    model.train_on_batch(X, Y)
    assert torch.equal(model.to_module().hidden.weight, net.hidden.weight)
    assert not model.to_module().hidden.weight.requires_grad
    net.requires_grad_(True)
    model.train_on_batch(X, Y)
    assert not torch.equal(model.to_module().hidden.weight, net.hidden.weight)


def test_a_fixed_part_in_eval_mode_stays_in_it():
    net = classifier()
    net.norm.requires_grad_(False).eval()
    model = model_of(net)
    assert_close(model.train_on_batch(X, Y)["loss"], F.cross_entropy(net(TX), TY).item())
    assert not model.to_module().norm.running_mean.any()


def test_a_pretrained_module_drops_under_lora_but_not_as_a_frozen_stage():
    def losses(module, **options):
        return {model_of(module, seed=s, **options).train_on_batch(X, Y)["loss"] for s in (0, 1)}

    net = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5))).eval()
    assert len(losses(adapters.lora(net, "0/weight"))) == 2
    assert len(losses(adapters.chain(body=net, head=nn.Linear(4, 3)), freeze="body")) == 1


def test_a_module_in_eval_mode_trains_in_training_mode_whatever_surrounds_the_call():
    with torch.no_grad():
        model = model_of(net := classifier().eval())
        model.train_on_batch(X, Y)
    theirs, _ = stepped(net, lambda net: F.cross_entropy(net(TX), TY))
    assert_same_change(model.to_module(), theirs, net)


def test_the_users_module_and_ours_share_nothing():
    net, before = classifier(), weights_of(classifier())
    model = model_of(net)
    expected = model.predict(X)
    with torch.no_grad():
        model.to_module().out.weight.zero_()
        net.out.bias.add_(1)
    assert_close(model.predict(X), expected)
    model.fit(X, Y, verbose=0)
    assert_close(weights_of(net), before | {"out.bias": before["out.bias"] + 1})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_weights_keep_their_dtype(dtype):
    model = model_of(net := classifier().to(dtype))
    model.train_on_batch(X, Y)
    theirs, _ = stepped(net, lambda net: F.cross_entropy(net(TX.to(dtype)).float(), TY))
    ours = model.to_module()
    assert [t.dtype for t in ours.state_dict().values()] == [
        t.dtype for t in net.state_dict().values()
    ]
    assert_close(
        weights_of(ours), weights_of(theirs), atol=1e-2 if dtype == torch.bfloat16 else 1e-5
    )


def test_inputs_go_by_name_and_constants_by_partial():
    class Named(nn.Module):
        def forward(self, query, key=None, *, scale=1, shift=0, **others):
            return (query - key) * scale + shift + others.get("extra", 0)

    model = adapters.Model(functools.partial(Named(), scale=3, shift=torch.ones(4)))
    assert_close(model.predict({"key": X, "query": 2 * X, "extra": X}), 4 * X + 1)
    with pytest.raises(ValueError, match=r"'extar'.*never reads"):
        model.predict({"key": X, "query": X, "extar": X})


def test_one_export_for_each_mode_serves_all_shapes():
    class Sequences(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.drop = nn.LSTM(4, 3, batch_first=True), nn.Dropout(0.1)

        def forward(self, x):
            return self.drop(self.rnn(x)[0])[:, -1]

    model = model_of(Sequences())
    with exports() as made:
        for rows, length in ((8, 5), (3, 9), (4, 4)):
            x = np.random.default_rng(0).normal(size=(rows, length, 4)).astype("float32")
            model.train_on_batch(x, Y[:rows])
            assert_close(model.predict(x), model.to_module()(torch.tensor(x)).detach().numpy())
    assert made.call_count == 2


def test_a_branch_on_a_size_is_taken_for_each_shape():
    def middle(self, h):
        return (h * 2 if h.shape[0] > 5 else h + h.shape[0] % 2).squeeze().expand(h.shape)

    model = adapters.Model(net := Net(middle))
    for rows in (4, 8, 3, 1, 6, 2):
        assert_close(model.predict_on_batch(X[:rows]), net(TX[:rows]).detach().numpy())


def test_export_refuses_a_branch_on_the_batch_size(tmp_path):
    model = adapters.Model(Net(lambda self, h: h * 2 if h.shape[0] == 64 else h))
    model.init(X)
    with pytest.raises(ValueError, match="symbolic batch size"):
        model.export(tmp_path / "f")


@pytest.mark.parametrize("bad", [10, -1])
def test_an_id_out_of_range_is_an_error_on_every_path(bad):
    model = model_of(nn.Sequential(nn.Embedding(10, 2), nn.Flatten(), nn.Linear(4, 3)))
    good = np.ones((8, 2), "int32")
    ids = np.vstack([good[1:], [[1, bad]]]).astype("int32")
    model.predict(good)
    for call in (
        lambda: model.fit(ids, Y, batch_size=2, shuffle=False),
        lambda: model.evaluate([(good, Y)] * 3 + [(ids, Y)]),
        lambda: model.predict(ids),
        lambda: model.predict(iter([good, ids])),
    ):
        with pytest.raises(ValueError, match=f"x holds the id {bad}, .* from 0 to 9"):
            call()
    assert model.step == 0


def test_a_module_on_the_meta_device_takes_a_state_dict():
    with torch.device("meta"):
        model = adapters.Model(type(classifier())(0.0))
    with pytest.raises(ValueError, match="only the shapes"):
        model.predict(X)
    model.load_weights(classifier().state_dict())
    assert_close(model.predict(X), classifier().eval()(TX).detach().numpy())


def test_a_final_softmax_is_read_as_probabilities():
    logs = [
        model_of(nn.Sequential(classifier(), last)).test_on_batch(X, Y)
        for last in (nn.Softmax(-1), nn.Identity())
    ]
    assert_close(*logs)


def test_a_pickle_keeps_what_is_frozen():
    net = classifier()
    net.hidden.requires_grad_(False)
    model = pickle.loads(pickle.dumps(adapters.Model(net, "crossentropy", optimizer="sgd")))
    model.train_on_batch(X, Y)
    assert torch.equal(model.to_module().hidden.weight, net.hidden.weight)
    assert not torch.equal(model.to_module().out.weight, net.out.weight)


def test_a_custom_function_works_under_every_wrapper():
    net = RIGHT["a function with saved tensors"]
    plain, cut = model_of(net), model_of(copy.deepcopy(net), remat=True)
    tuned = model_of(adapters.lora(net, "first/weight"), precision="bfloat16")
    for model in (plain, cut, tuned):
        model.train_on_batch(X, Y)
    assert_close(cut.params, plain.params)
    assert jax.numpy.any(tuned.params["first/weight/lora_b"])


def test_pytorchs_losses_and_optimizers_are_refused_by_name():
    net = classifier()
    with pytest.raises(TypeError, match=r"CrossEntropyLoss is PyTorch's.*'crossentropy'"):
        adapters.Model(net, nn.CrossEntropyLoss())
    with pytest.raises(TypeError, match=r"SGD is PyTorch's.*Optax"):
        adapters.Model(net, optimizer=torch.optim.SGD(net.parameters()))


def test_batchnorm_on_a_last_batch_of_one_row_names_the_way_round():
    with pytest.raises(ValueError, match="drop_remainder=True"):
        model_of(classifier()).fit(X, Y, batch_size=7, verbose=0)


def test_a_distribution_samples_by_our_keys_and_gives_its_divergence():
    def middle(self, h):
        posterior = torch.distributions.Normal(h, self.last(h).exp())
        prior = torch.distributions.Normal(0.0, 1.0)
        adapters.add_loss("kl", torch.distributions.kl_divergence(posterior, prior).sum(-1))
        return posterior.rsample()

    model = adapters.Model(net := Net(middle))
    mean = net.first(TX)
    variance = (2 * net.last(mean)).exp()
    wanted = (variance + mean**2 - 1 - variance.log()).sum(-1).mean() / 2
    assert_close(model.test_on_batch(X)["kl"], wanted.item())
    assert (model.predict(X, seed=0) != model.predict(X, seed=1)).all()


def test_a_nan_names_the_line_of_forward():
    class Logged(nn.Linear):
        def forward(self, x):
            return super().forward(torch.log(x + 10))

    x = np.where(np.arange(12)[:, None] == 7, -999, np.ones((12, 4), np.float32))
    with pytest.raises(adapters.NonFiniteError, match=r"`return super.*torch\.log") as caught:
        adapters.Model(Logged(4, 1), "mse", None, "sgd").fit(x, x[:, 0], verbose=0)
    assert caught.value.rows == [7]
