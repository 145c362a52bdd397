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


CHANGING = {
    "mask": (lambda m: m[0].weight.register_hook(torch.tril), r"the weight of '0' \(Linear\).*changes"),
    "clip": (lambda m: m[1][1].bias.register_hook(lambda g: g.clamp(-5, 5)), "the bias of '1/1'.*changes"),
    "reversal at the input": (lambda m: m[0].register_full_backward_hook(reverse), "^'0'.*changes"),
    "scale": (
        lambda m: m[1].register_full_backward_pre_hook(lambda _, outputs: (outputs[0] / 2,)),
        r"^'1' \(Sequential\).*changes",
    ),
    "detach": (lambda m: m[1][0].register_forward_hook(lambda _, x, y: y.detach()), "^'1/0'.*changes"),
    "detach all": (lambda m: m.register_forward_hook(lambda _, x, y: y.detach()), "^the module.*changes"),
    "dropout in training": (
        lambda m: m[1][0].register_forward_hook(lambda layer, _, y: F.dropout(y, training=layer.training)),
        "^'1/0'.*changes the output in training mode",
    ),
    "noise at the end": (
        lambda m: m.register_forward_hook(lambda layer, _, y: y + layer.training * torch.randn_like(y)),
        "^the module.*changes the output in training mode",
    ),
    "reversal in training": (
        lambda m: m[0].register_full_backward_hook(lambda *args: reverse(*args) if m.training else None),
        "^'0'.*changes the gradients in training mode",
    ),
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


def test_a_hook_for_all_modules_is_refused_only_if_it_changes_training():
    everywhere = nn.modules.module
    with everywhere.register_module_forward_hook(lambda *args: None):
        ls.from_torch(stack(), X)
    halving = everywhere.register_module_full_backward_pre_hook(lambda _, outputs: (outputs[0] / 2,))
    with halving, pytest.raises(ls.BadValueError, match=r"for all modules.*changes the gradients"):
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
