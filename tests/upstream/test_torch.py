"""Fails when PyTorch keeps its hooks elsewhere, or no longer reads those tables."""

import pytest

from layerseq.upstream import loaders

torch = pytest.importorskip("torch")

from layerseq.upstream.torch import global_hooks, module_hooks, parameter_hooks  # noqa: E402


def test_each_kind_of_hook_is_listed_and_stops_when_its_table_is_cleared():
    layer, calls = torch.nn.Linear(2, 2), []
    assert not any([*module_hooks(layer), *parameter_hooks(layer.weight)])
    for register in (
        layer.register_forward_pre_hook,
        layer.register_forward_hook,
        layer.register_full_backward_pre_hook,
        layer.register_full_backward_hook,
        layer.weight.register_hook,
        layer.weight.register_post_accumulate_grad_hook,
    ):
        register(lambda *args: calls.append(None))
    tables = [*module_hooks(layer), *parameter_hooks(layer.weight)]
    for left in range(6, -1, -1):
        calls.clear()
        layer(torch.ones(2, requires_grad=True)).sum().backward()
        assert len(calls) == left
        tables[left - 1].clear()


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_a_hook_for_all_modules_is_listed_and_stops_when_its_table_is_cleared(kind):
    register, calls = getattr(torch.nn.modules.module, f"register_module_{kind}_hook"), []
    with register(lambda *args: calls.append(None)):
        (table,) = filter(None, global_hooks())
        for _ in range(2):
            torch.nn.Tanh()(torch.ones(2, requires_grad=True)).sum().backward()
            table.clear()
    assert len(calls) == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_persistent_workers_have_one_iterator_which_counts_its_batches():
    loader = torch.utils.data.DataLoader(range(4), 1, num_workers=1, persistent_workers=True)
    iterator = iter(loader)
    next(iterator)
    assert loaders.batches_given_by(iterator) == 1
    assert (iter(loader) is iterator, loaders.batches_given_by(iterator)) == (True, 0)
    assert not loaders.starts_each_pass_afresh(loader)
    assert loaders.starts_each_pass_afresh(torch.utils.data.DataLoader(range(4)))
