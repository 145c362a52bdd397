"""`from_torch` refuses the hooks that change how a module trains, and only those."""

import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn
from torch.nn import functional as F

import layerseq as ls

X = torch.randn((4, 3), generator=torch.Generator().manual_seed(0))


def stack():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), nn.Sequential(nn.Tanh(), nn.Linear(3, 2)))


def reverse(module, inputs, outputs):
    return (-inputs[0],)


def watch(module, seen):
    """Adds a hook of each kind that only looks."""
    for layer in module.modules():
        layer.register_forward_hook(lambda *args: seen.append("forward"))
        layer.register_full_backward_hook(lambda *args: seen.append("backward"))
    for parameter in module.parameters():
        parameter.register_hook(lambda gradient: seen.append("parameter"))


def renorm(layer, inputs):
    layer.weight.data = layer.weight.data.renorm(2, 0, 0.1)


def quietly(function):
    """A hook that calls `function` with the module and the output, and returns nothing."""

    def hook(layer, inputs, output):
        function(layer, output)

    return lambda m: m[0].register_forward_hook(hook)


def halve_in_numpy(layer, output):
    output.detach().numpy()[:] /= 2


CHANGING = {
    "mask": (lambda m: m[0].weight.register_hook(torch.tril), r"the weight of '0' \(Linear\).*returns"),
    "clip that x does not reach": (
        lambda m: m[1][1].bias.register_hook(lambda g: g.clamp(-1e9, 1e9)),
        "the bias of '1/1'.*returns",
    ),
    "clip only if large": (
        lambda m: m[1][1].bias.register_hook(lambda g: g / g.norm() if g.norm() > 5 else None),
        "the bias of '1/1'.*returns",
    ),
    "tiny decay": (lambda m: m[0].bias.register_hook(lambda g: g + 1e-6 * m[0].bias), "bias of '0'.*returns"),
    "clip in place": (lambda m: m[0].bias.register_hook(lambda g: g.clamp_(max=1e9)), "bias of '0'.*writes"),
    "reversal at the input": (lambda m: m[0].register_full_backward_hook(reverse), "^'0'.*returns"),
    "scale": (
        lambda m: m[1].register_full_backward_pre_hook(lambda _, outputs: (outputs[0] / 2,)),
        r"^'1' \(Sequential\).*returns",
    ),
    "detach": (lambda m: m[1][0].register_forward_hook(lambda _, x, y: y.detach()), "^'1/0'.*returns"),
    "detach all": (lambda m: m.register_forward_hook(lambda _, x, y: y.detach()), "^the module.*returns"),
    "skip": (lambda m: m[1][0].register_forward_hook(lambda _, x, y: x[0]), "^'1/0'.*changes the output"),
    "dropout in training": (
        lambda m: m[1][0].register_forward_hook(lambda layer, _, y: F.dropout(y, training=layer.training)),
        "^'1/0'.*returns",
    ),
    "noise at the end": (
        lambda m: m.register_forward_hook(lambda _, x, y: y + torch.randn_like(y) if m.training else y),
        "^the module.*returns",
    ),
    "reversal in training": (
        lambda m: m[0].register_full_backward_hook(lambda *args: reverse(*args) if m.training else None),
        "^'0'.*returns",
    ),
    "pruning again": (quietly(lambda layer, _: layer.weight.data.mul_(torch.ones(3, 3))), "^'0'.*writes"),
    "max norm in place": (quietly(lambda layer, _: layer.weight.data.clamp_(max=0)), "^'0'.*writes"),
    "max norm": (lambda m: m[0].register_forward_pre_hook(renorm), "^'0'.*sets `data`"),
    "stays in eval mode": (quietly(lambda layer, _: layer.eval()), "^'0'.*sets `training`"),
    "freezes": (quietly(lambda layer, _: layer.requires_grad_(False)), "^'0'.*sets `requires_grad`"),
    "on the activation": (quietly(lambda _, y: y.register_hook(lambda g: g.clamp(max=1e9))), "^'0'.*returns"),
    "on the grad_fn": (
        quietly(lambda _, y: y.grad_fn.register_prehook(lambda g: (-g[0],))),
        "^'0'.*changes the gradients",
    ),
    "through NumPy": (quietly(halve_in_numpy), "^'0'.*changes the output"),
    "accumulated": (
        lambda m: m[0].bias.register_post_accumulate_grad_hook(lambda bias: bias.data.zero_()),
        "the bias of '0'.*accumulated",
    ),
    "broken": (lambda m: m[0].bias.register_hook(lambda g: 1 / 0), "the bias of '0'.*ZeroDivisionError"),
}


@pytest.mark.parametrize("kind", CHANGING)
def test_a_hook_that_changes_training_is_named_among_harmless_ones_and_can_be_removed(kind):
    add, message = CHANGING[kind]
    module = stack()
    module[1][1].weight.register_hook(lambda gradient: None)
    handle = add(module)
    state = torch.get_rng_state()
    for _ in range(2):  # The hook is still there after a refusal.
        with pytest.raises(ls.BadValueError, match=f"{message}.*remove"):
            ls.from_torch(module, X)
    assert torch.equal(state, torch.get_rng_state())
    assert all(layer.training for layer in module.modules())
    assert all(parameter.requires_grad for parameter in module.parameters())
    handle.remove()
    np.testing.assert_allclose(ls.from_torch(module, X)(X.numpy()), stack()(X).detach(), atol=1e-6)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_hooks_that_only_look_are_let_through_and_the_module_stays_as_it_was(context):
    module, seen = stack().append(nn.BatchNorm1d(2)).append(nn.Dropout()), []
    watch(module, seen)
    state = torch.get_rng_state()
    with context():
        ls.from_torch(module, X.tolist(), rngs=nnx.Rngs(0))
    assert torch.equal(state, torch.get_rng_state())
    assert module.training and module[2].num_batches_tracked == 0
    assert all(parameter.grad is None for parameter in module.parameters())
    seen.clear()
    module(X.clone().requires_grad_()).sum().backward()
    assert [seen.count(kind) for kind in ("forward", "backward", "parameter")] == [7, 7, 6]


def test_a_hook_that_samples_for_a_log_is_let_through_with_one_example_and_mixed_modes():
    module, seen = stack().append(nn.BatchNorm1d(2)).append(nn.Dropout()), []
    module[1].eval()
    module[0].register_forward_hook(lambda _, x, y: seen.append(y[0, torch.randint(3, ())]))
    ls.from_torch(module, X[:1])
    assert [layer.training for layer in module] == [True, False, True, True]
    assert module[2].num_batches_tracked == 0
    module(X)
    assert module[2].num_batches_tracked == 1


def test_hooks_that_keep_activations_and_their_gradients_are_let_through():
    module, total, kept = stack(), torch.zeros(3), []

    def keep(layer, inputs, output):
        output.retain_grad()
        output.register_hook(lambda gradient: kept.append(gradient.numpy()) or gradient)
        total.add_(output.detach().clone().abs_().sum(0))
        layer.activation = output
        return output

    module[0].register_forward_hook(keep)
    np.testing.assert_allclose(ls.from_torch(module, X)(X.numpy()), stack()(X).detach(), atol=1e-6)
    assert kept and total.all()


def test_a_hook_is_named_also_where_the_module_fails_without_it_or_cannot_train():
    flattening = stack()
    flattening.register_forward_pre_hook(lambda _, inputs: inputs[0].flatten(1))
    with pytest.raises(ls.BadValueError, match=r"^the module.*returns"):
        ls.from_torch(flattening, X[:, :, None])
    with torch.inference_mode():
        untrainable = stack()
    untrainable[0].register_forward_hook(lambda _, x, y: 2 * y)
    with pytest.raises(ls.BadValueError, match=r"^'0'.*returns"):
        ls.from_torch(untrainable, X)


def test_a_hook_for_all_modules_is_refused_only_if_it_changes_training():
    everywhere = nn.modules.module
    with everywhere.register_module_forward_hook(lambda *args: None):
        ls.from_torch(stack(), X)
    halving = everywhere.register_module_full_backward_pre_hook(lambda _, outputs: (outputs[0] / 2,))
    with halving, pytest.raises(ls.BadValueError, match=r"for all modules.*returns"):
        ls.from_torch(stack(), X)


def test_a_hook_is_found_under_no_grad_and_behind_ids():
    module = nn.Sequential(nn.Embedding(5, 3), nn.ReLU(inplace=True))
    module[0].weight.register_hook(lambda gradient: 2 * gradient)
    with torch.no_grad(), pytest.raises(ls.BadValueError, match="the weight of '0'"):
        ls.from_torch(module, [1, 2])
    module.requires_grad_(False)  # The hook never runs now.
    module[1].register_forward_hook(lambda *args: None)
    assert ls.from_torch(module, [1, 2])(np.array([1])).shape == (1, 3)


def test_a_module_that_pytorch_cannot_train_is_ported_for_its_outputs():
    with torch.inference_mode():
        untrainable = stack()
    overwritten = nn.Sequential(nn.Sigmoid(), nn.ReLU(inplace=True))
    for module in (untrainable, overwritten):
        module.register_forward_hook(lambda *args: None)
        with torch.no_grad():
            np.testing.assert_allclose(ls.from_torch(module, X)(X.numpy()), module(X), atol=1e-6)


def test_the_hooks_of_a_lone_layer_count_too():
    layer = nn.Linear(3, 3)
    layer.weight.register_hook(torch.tril)
    with pytest.raises(ls.BadValueError, match=r"the weight of '0' \(Linear\)"):
        ls.from_torch(layer, X)
