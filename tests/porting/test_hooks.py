"""`from_torch` refuses every hook, or on request ports the module without them. It runs none."""

import pytest
import torch
from torch import nn

import layerseq as ls
from tests.porting.compared import assert_near, normal

X = normal(4, 3)
HOOKS = [
    (lambda module: module[1][1].register_forward_hook, r"'1/1' \(Linear\)"),
    (lambda module: module[1].register_forward_pre_hook, r"'1' \(Sequential\)"),
    (lambda module: module.register_full_backward_hook, "the module"),
    (lambda module: module[0].register_full_backward_pre_hook, "'0'"),
    (lambda module: module[0].weight.register_hook, "the weight of '0'"),
    (lambda module: module[0].bias.register_post_accumulate_grad_hook, "the bias of '0'"),
    (lambda module: nn.modules.module.register_module_forward_hook, "for all modules"),
]


@pytest.mark.parametrize(("register", "owner"), HOOKS)
def test_a_hook_is_refused_or_ignored_and_stays_with_the_module(register, owner):
    module, calls = nn.Sequential(nn.Linear(3, 3), nn.Sequential(nn.Tanh(), nn.Linear(3, 2))), []
    expected = module(X)
    with register(module)(lambda *args: calls.append(None)):
        with pytest.raises(ls.BadValueError, match=f'{owner}.* has a hook.*hooks="ignore"'):
            ls.from_torch(module, X)
        assert_near(ls.from_torch(module, X, hooks="ignore")(X.numpy()), expected)
        assert not calls
        module(X.clone().requires_grad_()).sum().backward()
        assert calls
    assert_near(ls.from_torch(module, X)(X.numpy()), expected)


def test_an_ignored_hook_does_not_change_the_port():
    layer = nn.Linear(3, 3)
    expected = layer(X)
    layer.register_forward_hook(lambda module, args, output: output + 1)
    assert_near(ls.from_torch(layer, X, hooks="ignore")(X.numpy()), expected)
    assert torch.equal(layer(X), expected + 1)
    with pytest.raises(ValueError, match="hooks"):
        ls.from_torch(layer, X, hooks=True)
