"""Compares a port's training with PyTorch's own."""

import numpy as np
import optax
import torch
from flax import nnx

import layerseq as ls


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=dtype)


def assert_near(actual, expected, tolerance=1e-5):
    expected = expected.detach().numpy()
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * max(1, abs(expected).max()))


def in_torch_layout(path, array):
    """Undoes the layout by PyTorch's documented shapes, apart from the code under test."""
    if path.endswith("kernel"):
        return np.moveaxis(array, (-1, -2), (0, 1))
    return np.asarray(array)


def torch_name(path):
    layer, _, name = path.rpartition("/")
    names = {"kernel": "weight", "scale": "weight", "embedding": "weight"}
    names |= {"mean": "running_mean", "var": "running_var"}
    return f"{layer.replace('/', '.')}.{names.get(name, name)}"


def counterparts(model, module):
    """PyTorch's tensor for each path: that of its name, or else the only one with its values."""
    named, found = module.state_dict(keep_vars=True), {}
    for path, array in ls.parameters(model, (nnx.Param, nnx.BatchStat)).items():
        values = in_torch_layout(path, array).ravel().tolist()
        equal = {id(each): each for each in named.values() if each.ravel().tolist() == values}
        if id(named.get(torch_name(path))) in equal:
            found[path] = named[torch_name(path)]
        else:
            (found[path],) = equal.values()
    return found


def assert_trains_alike(module, x, tolerance, example=None):
    """The output, the gradients, and the state after one step of SGD with weight decay."""
    model = ls.from_torch(module, x if example is None else example)
    theirs = counterparts(model, module)
    tensor = torch.tensor(x, requires_grad=x.dtype.kind == "f")
    expected = module(tensor.clone())
    target = normal(*expected.shape, dtype=expected.dtype)
    ((expected - target) ** 2).mean().backward()

    def loss_fn(model, x):
        output = model(x)
        return ((output - target.numpy()) ** 2).mean(), output

    argnums = (0, 1) if tensor.requires_grad else (0,)
    gradient = ls.grad(loss_fn, argnums=argnums, has_aux=True, update_state=False)
    (tangent, *by_input), output = ls.jit(gradient)(model, x)
    assert_near(output, expected, tolerance)
    for found in by_input:
        assert_near(found, tensor.grad, tolerance)
    assert len(tangent) == len(list(module.parameters()))
    for path, array in tangent.items():
        grad = theirs[path].grad
        assert (grad is None) == (path in tangent.unused)
        if grad is not None:
            assert_near(in_torch_layout(path, array).reshape(grad.shape), grad, tolerance)
    if tangent.unused == set(tangent):
        return

    torch.optim.SGD(module.parameters(), 0.1, weight_decay=0.1).step()
    tx = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1))
    ls.fit(model, lambda model, x: loss_fn(model, x)[0], (x,), tx, shuffle=False, allow_eval=True)
    for path, array in ls.parameters(model, (nnx.Param, nnx.BatchStat)).items():
        after = theirs[path]
        assert_near(in_torch_layout(path, array).reshape(after.shape), after, tolerance)
    return model
