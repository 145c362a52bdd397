import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx
from hypothesis import given, settings

import layerseq as ls
from layerseq import testing
from tests.helpers import arrays, assert_close, assert_same_bits, blocks, inputs, linear, square


@settings(max_examples=25)
@given(testing.sequentials(min_layers=1).filter(lambda pair: ls.parameters(pair[0])))
def test_assign_undoes_parameters(pair):
    model, saved, before = pair[0], ls.parameters(pair[0], (nnx.Param, nnx.BatchStat)), arrays(pair[0])
    nnx.update(model, jax.tree.map(lambda array: array * 0 + 1e6, nnx.state(model, nnx.Param)))
    ls.assign(model, saved)
    assert_same_bits(model, before)


def trained(seed):
    model = blocks(2, seed, dropout=0.5, norm=nnx.BatchNorm)
    model(inputs(seed=seed))
    return model


@pytest.mark.parametrize("form", ["module", "our file", "another's file", "state"])
def test_weights_and_statistics_come_and_all_else_stays(form, tmp_path):
    model, other, path = trained(0), trained(1), tmp_path / "file"
    numbers = nnx.Any(nnx.Param, nnx.BatchStat)
    ls.freeze(model[0]), model[1].eval()
    streams, named = arrays(nnx.state(model, nnx.RngState)), ls.parameters(other, numbers)
    source = {
        "module": lambda: other,
        "our file": lambda: ls.save(path, other) or path,
        "another's file": lambda: safetensors.numpy.save_file(jax.device_get(named), path) or str(path),
        "state": lambda: {str(i): nnx.state(block, numbers) for i, block in enumerate(other)},
    }[form]()
    assert ls.assign(model, source) == ([], [], [])
    assert_same_bits(
        (ls.parameters(model, numbers), arrays(nnx.state(model, nnx.RngState))), (named, streams)
    )
    assert model[1].dropout.deterministic
    assert len(ls.grad(square)(model, inputs()).unused) == 4


def test_a_body_is_loaded_under_a_new_head_and_only_its_tensors_are_read(tmp_path):
    old = ls.Sequential({"body": linear(0), "head": linear(1), "z": linear(2)})
    ls.save(tmp_path / "file", old)
    (tmp_path / "file").write_bytes(
        (tmp_path / "file").read_bytes()[:-4] + b"oops"
    )  # The last tensor is z's.
    model = ls.Sequential({"body": linear(3), "head": linear(4, 4, 2), "new": linear(5)})
    before = arrays(model)
    with pytest.raises(
        ls.StructureError, match=r"lacks 'new/bias'.*no 'z/bias'.*'head/bias' is float32\[4\] there"
    ):
        ls.assign(model, tmp_path / "file")
    with pytest.raises(ls.CheckpointError, match="checksum"):
        ls.assign(ls.Sequential({"body": model["body"], "z": linear()}), tmp_path / "file", strict=False)
    assert_same_bits(model, before)
    report = ls.assign(model, tmp_path / "file", strict=False)
    assert report == (["new/bias", "new/kernel"], ["z/bias", "z/kernel"], ["head/bias", "head/kernel"])
    assert_same_bits(model["body"], old["body"])


def test_taking_nothing_is_an_error_and_under_picks_a_part_of_a_file(tmp_path):
    model, fresh = linear(), linear(1)
    ls.fit(model, square, (inputs(),), optax.adam(0.1), checkpoint=tmp_path / "run")
    with pytest.raises(ls.StructureError, match="nothing in the source fits"):
        ls.assign(fresh, tmp_path / "run", strict=False)
    ls.assign(fresh, tmp_path / "run", under="model")
    assert_same_bits(fresh, model)


def test_the_targets_dtype_and_sharding_stay_and_no_memory_is_shared():
    model, sharding = (
        linear(param_dtype=jnp.bfloat16),
        jax.NamedSharding(jax.make_mesh((4,), ("x",)), jax.P("x")),
    )
    model.kernel.set_value(jax.device_put(model.kernel[...], sharding))
    source = {"bias": np.ones(4, jnp.bfloat16), "kernel": np.eye(4)}
    ls.assign(model, source)
    source["bias"][:] = 5
    assert (model.kernel.dtype, model.kernel.get_value().sharding) == (jnp.bfloat16, sharding)
    assert model.bias[...].tolist() == [1] * 4
    assert ls.assign(model, source | {"bias": np.ones(4, complex)}, strict=False).mismatched == ["bias"]


def test_a_tied_weight_is_taken_from_any_path_but_not_from_two_that_differ():
    model = ls.Sequential([linear()] * 2)
    ls.assign(model, {f"1/{path}": value for path, value in ls.parameters(linear(1)).items()})
    assert_same_bits(model[0], linear(1))
    ls.assign(untied := ls.Sequential(linear(2), linear(3)), model)
    assert_same_bits(untied[1], linear(1))
    with pytest.raises(ls.StructureError, match="tied"):
        ls.assign(model, ls.Sequential(linear(2), linear(3)))


def test_a_frozen_target_network_follows_under_jit():
    online, target = blocks(4, 0), blocks(4, 1)
    ls.freeze(target)
    expected = {
        path: 0.1 * a + 0.9 * ls.parameters(target)[path] for path, a in ls.parameters(online).items()
    }
    ls.jit(lambda a, b: ls.assign(b, optax.incremental_update(ls.parameters(a), ls.parameters(b), 0.1)))(
        online, target
    )
    assert_close(ls.parameters(target), expected)
    assert len(ls.grad(square)(target, inputs()).unused) == 8


def test_a_source_without_the_statistics_is_refused_unless_it_need_not_fit():
    model, source = trained(0), ls.parameters(trained(1))
    with pytest.raises(ls.StructureError, match=r"lacks '0/norm/mean'.*nnx\.BatchStat.*strict=False"):
        ls.assign(model, source)
    assert_same_bits(model, trained(0))
    assert len(ls.assign(model, source, strict=False).missing) == 4


class Counted(nnx.Module):
    def __init__(self, dtype):
        self.a, self.count = nnx.Param(np.float32(0)), nnx.Variable(jax.numpy.zeros(2, dtype))


@pytest.mark.parametrize(
    ("dtype", "fits", "beyond"),
    [("int32", 2**31 - 1, 2**31), ("uint8", 255, -1), ("float16", 2048, 70_000), ("float16", np.inf, 1e6)],
)
def test_a_number_beyond_the_range_of_the_dtype_is_refused(dtype, fits, beyond):
    model = Counted(dtype)
    with pytest.raises(ValueError, match=rf"'count' has {beyond}.*{dtype}.*wider"):
        ls.assign(model, {"a": 1.0, "count": [0, beyond]}, strict=False)
    assert model.a.get_value() == 0
    ls.assign(model, {"a": 1.0, "count": [0, fits]})
    assert model.count[...].tolist() == [0, fits]


def test_a_traced_integer_is_never_narrowed():
    assign = ls.jit(lambda model, count: ls.assign(model, {"count": count}, strict=False) and None)
    with pytest.raises(ValueError, match="cannot be checked"):
        assign(Counted("int8"), np.array([1, 300], "int32"))
    assign(model := Counted("int32"), np.array([1, 300], "int16"))
    assert model.count[...].tolist() == [1, 300]
