"""`from_torch` on modules with a `forward` of their own: each trains as in PyTorch, or is refused."""

import copy
import random

import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch import nn
from torch.nn import functional as F

import layerseq as ls
from tests.helpers import assert_same_bits
from tests.porting.compared import assert_near, assert_trains_alike, normal
from tests.porting.stacks import randomize

X = normal(5, 4, 6, 6)


class Net(nn.Module):
    """Its `forward` is a function of itself and the input."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def conv(outputs=4):
    return nn.Conv2d(4, outputs, 3, padding=1)


def weights(*shape):
    return nn.Parameter(torch.ones(shape))


def attention(net, x):
    q, k, v = (layer(x).flatten(2).transpose(1, 2) for layer in (net.q, net.k, net.v))
    return torch.softmax(q @ k.mT / 2, dim=-1).bmm(v).permute(0, 2, 1).contiguous().view(len(x), -1)


def beside(net, x):
    h = net.norm(x)
    return x + net.a(h) + net.b(h)


def gated(net, x):
    value, gate = net.a(x).chunk(2, dim=1)
    return value * gate.sigmoid()


def dense(net, x):
    for layer in net.layers:
        x = torch.cat([x, layer(x)], 1)
    return x


def shared_stem(net, x):
    h = net.a(x)
    return torch.cat([x, net.b(h), h.relu()], dim=1)


def in_place(net, x):
    h = net.a(x)
    h *= 2
    h /= 3
    h -= x
    F.leaky_relu(h, 0.2, inplace=True)
    return h.add(1)


def with_buffer(net):
    net.register_buffer("mean", torch.zeros(4))
    return net


class Causal(nn.Conv1d):
    def forward(self, x):
        return super().forward(F.pad(x.flatten(2), (2, 0)))


def tied_linear():
    return Net(
        lambda net, x: F.linear(net.a(x).tanh(), net.a.weight.t(), net.bias),
        a=nn.Linear(6, 3),
        bias=weights(6),
    )


PORTED = {
    "numbers": lambda: Net(lambda net, x: -(1 - 2 * x) / 3 + 2 / (x**2 + np.float32(1)) - 2**x),
    "functions": lambda: Net(
        lambda net, x: torch.sin(30 * x).abs().add(1).log().cos().exp().rsqrt().clamp(max=0.7)
    ),
    "activations": lambda: Net(
        lambda net, x: F.log_softmax(F.gelu(F.elu(F.silu(x), 0.5), approximate="tanh"), dim=1)
    ),
    "pools": lambda: Net(
        lambda net, x: F.adaptive_avg_pool2d(F.avg_pool2d(F.max_pool2d(x, 2, 1), 2, 1, 1), 2)
    ),
    "resampling": lambda: Net(
        lambda net, x: F.pixel_shuffle(F.interpolate(F.pad(x, (1, 1, 0, 1), "reflect"), scale_factor=2), 2)
    ),
    "reductions": lambda: Net(
        lambda net, x: x.mean([2], keepdim=True).sum(-1).prod(1) + x.amax((1, 2)).std(1, keepdim=True)
    ),
    "first maximum": lambda: Net(lambda net, x: x.relu().max(2)[0] + torch.max(x, dim=3).values),
    "indices": lambda: Net(lambda net, x: x[:, -1, None, ..., ::2] + x.split([1, 3], 1)[0][..., 1:4]),
    "shapes": lambda: Net(lambda net, x: x.view(-1, 36).unsqueeze(1).reshape(-1, 4, 2, 18).squeeze(1).T.T),
    "norms": lambda: Net(
        lambda net, x: F.normalize(F.layer_norm(F.group_norm(x, 2), (6,), net.w)), w=weights(6)
    ),
    "excitation": lambda: Net(
        lambda net, x: x * net.a(x.mean((2, 3))).view(-1, 4, 1, 1).expand_as(x), a=nn.Linear(4, 4)
    ),
    "attention": lambda: Net(attention, q=conv(), k=conv(), v=conv()),
    "beside": lambda: Net(beside, norm=nn.BatchNorm2d(4), a=conv(), b=conv()),
    "gated": lambda: Net(gated, a=conv(8)),
    "dense": lambda: Net(dense, layers=nn.ModuleList([conv(), nn.Conv2d(8, 2, 1)])),
    "shared stem": lambda: Net(shared_stem, a=conv(), b=conv()),
    "in place": lambda: Net(in_place, a=conv()),
    "in place on the skip": lambda: Net(
        lambda net, x: net.b(h := net.a(x)) + h, a=conv(), b=nn.Sequential(nn.ReLU(True), conv())
    ),
    "twice": lambda: Net(lambda net, x: net.a(x.cos()) - net.a(net.a(x)), a=conv()),
    "square": lambda: Net(lambda net, x: (h := net.a(x)) * h + x + x, a=conv()),
    "parameters": lambda: with_buffer(
        Net(lambda net, x: net.gain.exp() * (x - net.mean.view(4, 1, 1)), gain=weights(6))
    ),
    "token": lambda: Net(
        lambda net, x: torch.cat([net.token.expand(len(x), -1, -1, -1), x], 1), token=weights(1, 1, 6, 6)
    ),
    "made": lambda: Net(
        lambda net, x: x + net.table(torch.arange(6, device=x.device)), table=nn.Embedding(6, 6)
    ),
    "subclass": lambda: Causal(4, 3, 3),
    "tied": tied_linear,
    "stopped": lambda: Net(lambda net, x: net.a(x.float()) * x.detach().clone(), a=conv()),
}


@pytest.mark.parametrize("name", PORTED)
@pytest.mark.filterwarnings("ignore:The use of `x.T`")
def test_it_trains_alike_at_another_batch_size_and_loads_without_allow(name, tmp_path):
    module = randomize(PORTED[name](), 0)
    assert_trains_alike(module, X.numpy(), 1e-4, example=X[:1])
    ls.save(tmp_path / "port", ls.from_torch(module, X))
    assert_near(ls.predict(ls.load(tmp_path / "port"), X[:2]), module.eval()(X[:2]), 1e-4)


class Block(nn.Module):
    def __init__(self, stride=1):
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv2d(4, 4, 3, stride, 1), nn.BatchNorm2d(4), nn.ReLU(True)
        self.last = conv()
        self.shortcut = nn.Conv2d(4, 4, 1, stride) if stride > 1 else None

    def forward(self, x):
        out = self.last(self.relu(self.norm(self.conv(x))))
        out += x if self.shortcut is None else self.shortcut(x)
        return self.relu(out)


class ResNet(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.blocks = nn.ModuleList([Block(2), *(Block() for _ in range(depth))])
        self.head = nn.Linear(36, 2)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(F.dropout(x.view(-1, 36), 0.25, self.training))


def test_the_port_has_the_users_names_in_our_containers():
    model = ls.from_torch(ResNet(), X)
    assert model.names == ("blocks", None, None, "head")
    assert [type(model[f"blocks/{path}"]) for path in ("0", "0/0", "1/0")] == [
        ls.Sequential,
        ls.Parallel,
        ls.Residual,
    ]
    assert model["blocks/1/0"].names == ("conv", "norm", "relu", "last")
    assert model["blocks/0/0/shortcut"].strides == (2, 2)


def test_the_port_is_edited_and_scanned_like_any_model():
    module = randomize(ResNet(8), 0).eval()
    model = ls.from_torch(module, X)
    assert "while" in ls.jit(lambda model, x: model(x)).lower(model, X.numpy()).as_text()
    del model["blocks"][2:], module.blocks[2:]
    ls.units(model, "blocks/1/0/conv", X.numpy()).keep([0, 2])
    with torch.no_grad():
        module.blocks[1].last.weight[:, [1, 3]] = 0
    assert_near(model(X.numpy()), module(X))
    ls.units(model, "blocks/1/0/last", X.numpy()).grow(1, rngs=nnx.Rngs(0))  # The user's 36 follows.
    assert_near(model(X.numpy()), module(X))
    model.train()
    losses = ls.fit(model, lambda model, x: (model(x) ** 2).mean(), (X,), optax.adam(0.01), steps=20)["loss"]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("training", [False, True])
def test_a_functional_dropout_follows_the_mode(training):
    model = ls.from_torch(Net(lambda net, x: F.dropout(x, 0.25, net.training)).train(training), X)
    assert model[0].deterministic != training
    model.train()
    assert abs((model(X.numpy()) == 0).mean() - 0.25) < 0.06
    never = ls.from_torch(Net(lambda net, x: F.dropout(x, training=False)), X)
    assert_near(never(X.numpy()), X)


def test_several_outputs_come_as_a_tuple():
    module = Net(lambda net, x: (net.a(h := x.tanh()), net.b(h)), a=conv(), b=conv(2))
    for actual, expected in zip(ls.from_torch(module, X)(X.numpy()), module(X), strict=True):
        assert_near(actual, expected)


def test_a_port_takes_other_sizes_unless_the_forward_computes_with_them():
    longer = normal(2, 4, 9, 6)
    follows = Net(lambda net, x: x.view(x.size(0), x.size(1), -1).mean(2))
    assert_near(ls.from_torch(follows, X)(longer.numpy()), follows(longer))
    for function in (
        (lambda net, x: x.sum(2) / x.size(2)),
        (lambda net, x: x.flatten(2).relu().view(x.shape).mT[:, :, 0] / len(x[0, 0])),
    ):
        model = ls.from_torch(Net(function), X)
        assert_near(model(X[:2].numpy()), function(None, X[:2]))
        with pytest.raises(ValueError, match="computes with those sizes"):
            model(longer.numpy())


def test_the_module_is_left_as_it_was():
    def remembering(net, x):
        net.seen = net.norm(x)
        return net.seen

    module = Net(remembering, norm=nn.BatchNorm2d(4), seen=None)
    before, state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    ls.from_torch(module, X)
    assert module.seen is None and module.norm.training and "forward" not in vars(module.norm)
    assert_same_bits(
        [each.numpy() for each in module.state_dict().values()], [each.numpy() for each in before.values()]
    )
    assert torch.equal(state, torch.get_rng_state())


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x

    @staticmethod
    def backward(context, gradient):
        return -gradient


def crossing(net, x):
    gate = x.sigmoid()
    return gate * x.tanh() + (1 - gate) * x


def counting(net, x):
    net.calls += 1
    return x * 2 if net.calls > 1000 else x.relu()


def remembering(net, x):
    output, net.last = x if net.last is None else x + net.last, x
    return output.relu()


def through_a_view(net, x):
    h = x * 2
    h[:, :2].relu_()
    return h


def caught(net, x):
    try:
        return x * x.max().item()
    except Exception:
        return x.relu()


REFUSED = {
    "branches that cross": crossing,
    "reads the values": lambda net, x: x.relu() if x.sum() else -x,
    "calls 'gt'": lambda net, x: x.relu() if x.sum() > 0 else -x,
    "reads the values of": caught,
    "in train mode": lambda net, x: x.relu() * (2 if net.training else 1),
    "also in eval mode": lambda net, x: F.dropout(x),
    "at another batch size": lambda net, x: x / len(x),
    "another batch size, which": lambda net, x: x.relu() if x.shape[0] < 5000 else x.tanh(),
    "something else at another": lambda net, x: x.relu() if len(x) > 1 else x.tanh(),
    "sizes that depend on the batch size": lambda net, x: (
        (x.flatten(1) @ x.flatten(1).T).flatten().view(len(x), len(x))
    ),
    "changes its attribute 'calls'": counting,
    "from an earlier call": remembering,
    "an autograd Function": lambda net, x: Reversed.apply(x).relu(),
    "without gradients": lambda net, x: x + torch.no_grad()(torch.relu)(x),
    "written to a view": through_a_view,
    "writes to a parameter": lambda net, x: x + net.mean.add_(1).sum(),
    "calls 'randn_like'": lambda net, x: x + torch.randn_like(x),
    "calls 'add' with arguments": lambda net, x: torch.add(x, x, alpha=2),
    "expands a tensor": lambda net, x: x[:, :1].expand_as(x).sum(1),
    "returns a dict": lambda net, x: {"x": x},
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_a_port_would_not_follow_is_refused_by_path(words):
    net = with_buffer(Net(REFUSED[words], calls=0, last=None))
    module, path = (net, "the module") if "returns" in words else (nn.Sequential(nn.Tanh(), net), "'1'")
    with pytest.raises(ls.BadTypeError, match=f"{words}.*check_port") as caught:
        ls.from_torch(module, X)
    if "view" not in words:
        assert str(caught.value).startswith(f"{path} (Net)")
    assert (net.calls, net.last, net.mean.sum()) == (0, None, 0)


def test_a_rare_draw_in_python_is_refused():
    state = random.getstate()
    with pytest.raises(ls.BadTypeError, match="draws from"):
        ls.from_torch(Net(lambda net, x: x.relu() if random.random() > 1e-9 else x), X)
    assert random.getstate() == state


@pytest.mark.parametrize(
    ("function", "example", "other"),
    [
        (lambda net, x: nn.functional.pad(x, (0, -x.size(3) % 4)).mean(3), (2, 2, 8, 8), (2, 2, 8, 11)),
        (lambda net, x: (x.mean(1) if x.dim() == 3 else x).relu(), (2, 4), (3, 5, 4)),
        (lambda net, x: (x * 3 if x.size(1) == 1 else x).sum(1), (2, 3, 4), (2, 1, 4)),
    ],
    ids=["remainder", "rank", "one channel"],
)
def test_a_port_refuses_a_shape_for_which_the_forward_takes_other_steps(function, example, other):
    model = ls.from_torch(Net(function), normal(*example))
    with pytest.raises(ValueError, match="computes with those sizes"):
        model(normal(*other).numpy())


def test_an_axis_that_is_counted_from_the_end_stays_so_at_another_rank():
    module, x = Net(lambda net, x: x.split(2, -1)[1].relu()), normal(3, 5, 4)
    assert_near(ls.from_torch(module, normal(2, 4))(x.numpy()), module(x))


def test_the_slips_of_a_pytorch_user_are_named():
    model = ls.Sequential({"layer1": ls.Sequential([ls.Residual(ls.Sequential({"conv": abs}))] * 2)})
    with pytest.raises(KeyError, match="Did you mean 'layer1/0/0/conv'"):
        model["layer1/0/conv"]
    with pytest.raises(KeyError, match="as in 'layer1/0'"):
        model["layer1.0"]
    with pytest.raises(TypeError, match="PyTorch's ReLU"):
        model.append(nn.ReLU())
    with pytest.raises(TypeError, match=r"pass x\.numpy\(\)"):
        ls.from_torch(conv(), X)(X)
