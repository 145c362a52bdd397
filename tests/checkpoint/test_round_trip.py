import collections
import dataclasses
import enum
import functools
import os
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

import layerseq as ls
from tests.checkpoint import zoo
from tests.helpers import (
    Block,
    arrays,
    assert_close,
    assert_same_bits,
    blocks,
    inputs,
    linear,
    run_python,
    square,
)

Pair = collections.namedtuple("Pair", "left right")
Colour = enum.Enum("Colour", "RED BLUE")


@dataclasses.dataclass(frozen=True)
class Config:
    rate: float


class Positive(nnx.Param):
    """A softplus-constrained parameter."""

    def constrained(self):
        return jax.nn.softplus(self[...]) + self.floor


class Kernel(nnx.Module):
    def __init__(self):
        self.length, self.profile = Positive(jnp.zeros(()), floor=0.05), jnp.exp

    def __call__(self, a, b):
        return self.profile(-(((a[:, None] - b[None]) / self.length.constrained()) ** 2) / 2)


class GaussianProcess(nnx.Module):
    def __init__(self, x, y):
        self.kernel, self.noise, self.x, self.y = Kernel(), Positive(jnp.zeros(()), floor=0.01), x, y

    def covariance(self):
        return self.kernel(self.x, self.x) + self.noise.constrained() * jnp.eye(len(self.x))

    def __call__(self, x):
        return self.kernel(x, self.x) @ jnp.linalg.solve(self.covariance(), self.y)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


def again(path, value, **options):
    ls.save(path, value)
    return ls.load(path, **options)


VALUES = [
    *(None, True, 1, 2**80, 2.0, -0.0, float("inf"), float("nan"), 1 - 2j, "naïve \ud800 <b>", b"\x00\xff"),
    *(
        np.float32(1.5),
        np.float64(0.1),
        np.int8(-3),
        np.bool_(True),
        np.str_("text"),
        np.dtype("int16"),
        jnp.bfloat16,
    ),
    *(
        [1, (2, [3.0])],
        {"b": 1, 2: (), (1, 2): None},
        {1, 2},
        range(3),
        slice(1, None),
        ...,
        "array",
        ["array", 1],
    ),
    *(collections.OrderedDict(z=1, a=2), Pair(1, "x"), Colour.BLUE, Config(0.5), PartitionSpec("x", None)),
    *(jnp.exp, nnx.relu, jnp.add, functools.partial(nnx.gelu, approximate=False)),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_plain_values_keep_their_types(path, value):
    loaded = again(path, value, allow=[Pair, Colour, Config])
    assert (type(loaded), repr(loaded)) == (type(value), repr(value))


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_arrays_are_exact(path, shape, x64):
    dtypes = [
        jnp.bfloat16,
        jnp.float16,
        float,
        np.complex64,
        complex,
        np.int8,
        np.uint64,
        bool,
        jnp.float8_e4m3fn,
    ]
    numbers = np.abs(np.random.default_rng(0).normal(size=shape[::-1]).T * 9)
    saved = [library.asarray(numbers.astype(dtype)) for dtype in dtypes for library in (np, jnp)]
    saved += [numbers.astype(">f4"), numbers.astype("U3")] if shape else []
    saved += [jnp.full(shape, 0.5), jax.random.split(jax.random.key(1, impl="rbg"), shape), jax.random.key(2)]
    loaded = again(path, saved)
    assert_same_bits(loaded, saved)
    form = lambda a: (type(a), a.dtype, getattr(a, "weak_type", None))  # noqa: E731
    assert list(map(form, loaded)) == list(map(form, saved))


def test_float64_is_not_rounded_silently(path):
    with jax.enable_x64(True):
        ls.save(path, jnp.ones(2, float))
    with pytest.raises(ls.CheckpointError, match="jax_enable_x64"):
        ls.load(path)


def test_the_zoo_has_every_layer_of_flax():
    classes = {type(node) for _, node in nnx.iter_graph(list(zoo.layers(0).values()))}
    layers = {c for c in vars(nnx).values() if isinstance(c, type) and c.__module__.startswith("flax.nnx.nn")}
    assert {c.__name__ for c in layers - classes if issubclass(c, nnx.Module)} <= {"RNNCellBase", "RoPE"}


def test_every_layer_round_trips(path):
    saved = zoo.layers(0)
    ls.save(path, saved)
    for loaded in (ls.load(path), ls.load(path, into=zoo.layers(1))):
        assert_same_bits(loaded, saved)
        for name, layer in zoo.layers(0).items():
            assert_same_bits(loaded[name](zoo.X), layer(zoo.X))
    loaded = ls.load(path)
    assert jax.tree.structure(loaded["MultiHeadAttention"]) == jax.tree.structure(saved["MultiHeadAttention"])
    assert_close(nnx.jit(square)(loaded["containers"], zoo.X), square(saved["containers"], zoo.X))


@pytest.mark.parametrize("version", ["0.12.8", "0.12.12"])
@pytest.mark.parametrize("number", [2, 3, 4])
def test_a_checkpoint_of_fit_resumes_under_either_version_and_only_for_its_own_run(number, version, path):
    path.write_bytes((zoo.FIXTURES / f"format-{number}-flax-{version}-fit.safetensors").read_bytes())
    others = [({"x": zoo.X + 1}, "other data")]
    if number == 2:  # It has the optimizer's numbers. Later ones have a trace, which is of one version.
        others.append(({"rate": 0.02}, "other settings"))
    for other, message in others:
        with pytest.raises(ls.CheckpointError, match=message):
            zoo.fitted(8, path, **other)
    (history, average), (unbroken, expected) = zoo.fitted(8, path), zoo.fitted(8, None)
    assert_close(history["loss"], unbroken["loss"])
    if number < 4:  # Their average began at the first weights, which still have 0.5**8 of it.
        first = ls.parameters(ls.mlp([2, 4, 2], rngs=nnx.Rngs(0)))
        expected = optax.incremental_update(first, expected, 0.5**8)
    else:
        assert_close(history, unbroken)
    assert_close(average, expected)


@pytest.mark.parametrize("version", ["0.12.8", "0.12.12"])
@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_files_of_each_format_and_flax_version_open(number, version):
    stem = zoo.FIXTURES / f"format-{number}-flax-{version}"
    for into in (None, {"layers": zoo.layers(1), "outputs": None}):
        saved = ls.load(f"{stem}-layers.safetensors", into=into)
        assert_close({name: layer(zoo.X) for name, layer in saved["layers"].items()}, saved["outputs"], 1e-4)
        assert (
            ls.parameters(saved["layers"]["WeightNorm"]).keys()
            == ls.parameters(zoo.layers(0)["WeightNorm"]).keys()
        )
    model, optimizer = ls.load(f"{stem}-run.safetensors", tx=optax.adamw(0.01, eps=1e-3))
    assert_close(
        ls.fit(model, zoo.loss, (zoo.X,), optimizer, epochs=3)["loss"],
        ls.load(f"{stem}-losses.safetensors"),
        1e-3,
    )


def test_names_ties_flags_modes_and_streams(path):
    block = Block(nnx.Rngs(0), dropout=0.5)
    model = ls.Sequential({"first": block, "norm": nnx.BatchNorm(4, rngs=nnx.Rngs(0)), "again": block})
    model(inputs())
    model["norm"].eval()
    ls.freeze(model["norm"])
    loaded = again(path, model, allow=[Block])
    assert loaded.names == model.names
    assert loaded[0] is loaded[2]
    assert (
        ls.grad(square)(loaded, inputs()).unused
        == ls.grad(square)(model, inputs()).unused
        == {"norm/bias", "norm/scale"}
    )
    assert_same_bits(loaded(inputs()), model(inputs()))
    assert "first/linear/kernel" in safetensors.numpy.load_file(path)


def test_deep_nesting(path):
    model = linear()
    for _ in range(150):
        model = ls.Sequential(model)
    assert_same_bits(ls.parameters(again(path, model)), ls.parameters(model))


NEW_PROCESS = """
import sys, jax.numpy as jnp, optax, layerseq as ls
from tests.checkpoint import test_round_trip as here, zoo
allow = [here.GaussianProcess, here.Kernel, here.Positive]
saved = ls.load(sys.argv[1], allow=allow, tx=optax.adamw(0.01, eps=1e-3))
ls.fit(saved["run"][0], zoo.loss, (zoo.X,), saved["run"][1], epochs=2)
predictions = saved["gp"](jnp.linspace(0, 3, 7))
ls.save(sys.argv[1], [predictions, saved["run"][0], saved["flow"].log_prob(jnp.ones(3))])
"""


def test_a_new_process_predicts_and_trains_with_the_same_bits(path):
    from numpyro import distributions

    x = np.linspace(0, 3, 9, dtype=np.float32)
    process = GaussianProcess(x, np.sin(x))
    evidence = lambda gp, _: -jax.scipy.stats.multivariate_normal.logpdf(gp.y, 0 * gp.y, gp.covariance())  # noqa: E731
    ls.fit(process, evidence, (x,), optax.adam(0.1), epochs=20)
    base = ls.flows.Join(
        distributions.LogNormal(0.0, 1.0), distributions.Uniform(-2.0, 2.0).expand([2]).to_event(1)
    )
    flow = ls.flows.Flow(base, ls.Sequential(ls.flows.Cumsum()))
    model, optimizer = zoo.run()
    ls.save(path, {"gp": process, "run": (model, optimizer), "flow": flow})
    run_python("-c", NEW_PROCESS, path)
    ls.fit(model, zoo.loss, (zoo.X,), optimizer, epochs=2)
    assert_same_bits(ls.load(path), [process(jnp.linspace(0, 3, 7)), model, flow.log_prob(jnp.ones(3))])


def test_an_optimizer_loaded_with_its_model_follows_edits_at_once(path):
    model, optimizer = zoo.run()
    loaded, loaded_optimizer = again(path, (model, optimizer), tx=optimizer.tx)
    del loaded[0]
    loaded_optimizer.sync(loaded)
    assert_same_bits(loaded_optimizer.state_of("6/kernel"), optimizer.state_of("7/kernel"))


@pytest.mark.parametrize(
    "tx", [optax.sgd(0.1), optax.adamw(0.1), optax.yogi(0.1), optax.adam(optax.constant_schedule(1))]
)
def test_a_wrong_transformation_is_an_error(path, tx):
    model = linear()
    with pytest.raises(ls.LayerseqError, match="tx"):
        again(path, (model, ls.Optimizer(model, optax.adam(0.1))), tx=tx)


def test_an_optimizer_loads_without_its_transformation_and_says_so_when_it_is_used(path):
    model, x = ls.mlp([4, 4, 4], rngs=nnx.Rngs(0)), inputs()
    optimizer = ls.Optimizer(model, optax.adam(0.1), ema=0.5)
    ls.fit(model, square, (x,), optimizer, checkpoint=path)
    loaded = ls.load(path)
    copy, idle = loaded["model"], loaded["optimizer"]
    assert_same_bits(idle.averaged(copy)(x), optimizer.averaged(model)(x))
    for use in [
        lambda: idle.update(copy, ls.grad(square)(copy, x)),
        lambda: ls.fit(copy, square, (x,), idle),
        lambda: idle.reset("0"),
        lambda: ls.save(path, loaded),
    ]:
        with pytest.raises(ls.UsageError, match="Load it again with tx="):
            use()
    ls.units(copy, "0", x).keep([0, 1])
    assert copy[0].kernel.shape == (4, 2)


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    width: int
    scale: float = 0.5


def test_an_object_with_slots_comes_back_and_is_compared(path):
    def configured(width):
        model = linear()
        model.config = Slotted(width)
        return model

    assert again(path, configured(3), allow=[Slotted]).config == Slotted(3)
    with pytest.raises(ls.StructureError, match="config/width"):
        ls.load(path, into=configured(2))


def test_a_list_that_is_nested_too_deep_is_refused_before_its_end_is_reached(path):
    value = []
    for _ in range(100_000):
        value = [value]
    tracemalloc.start()
    with pytest.raises(ls.BadValueError, match="nested more than 100 deep"):
        ls.save(path, value)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_abstract_loading_reads_no_weights(path):
    model = blocks(2, dropout=0.5)
    ls.save(path, (model, ls.Optimizer(model, optax.adam(0.1))))
    path.write_bytes(path.read_bytes()[:-8] + b"spoilt!!")
    loaded, _ = ls.load(path, allow=[Block], abstract=True)
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(loaded))
    assert [(a.shape, a.dtype) for a in jax.tree.leaves(loaded)] == [
        (a.shape, a.dtype) for a in jax.tree.leaves(model)
    ]


@pytest.mark.devices(4)
def test_loading_onto_a_device_or_a_sharding(path):
    model, sharding = blocks(2, dropout=0.5), NamedSharding(jax.make_mesh((4,), ("x",)), PartitionSpec("x"))
    loaded = again(path, model, allow=[Block], device=jax.devices()[2])
    assert all(leaf.devices() == {jax.devices()[2]} for leaf in jax.tree.leaves(loaded))
    loaded = ls.load(path, allow=[Block], device=sharding)
    assert {value.sharding for value in ls.parameters(loaded).values()} == {sharding}
    assert {value.sharding for value in ls.parameters(ls.load(path, into=loaded)).values()} == {sharding}
    assert_same_bits(loaded, model)


def three(widths=(4, 4, 4), activation=jnp.tanh, seed=0):
    return ls.Sequential([*(linear(seed + i, 4, width) for i, width in enumerate(widths)), activation])


def tied():
    model = three(seed=9)
    model[2] = model[0]
    return model


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda: three((4, 4), seed=9), "4 layers, but the target has 3"),
        (lambda: three((4, 4, 5), seed=9), "at '2/out_features', the file has 4, but the target has 5"),
        (lambda: three(activation=jnp.sin, seed=9), "at '3', the file has .*tanh, but the target has .*sin"),
        (lambda: ls.Residual(list(three(seed=9))), "Sequential, but the target has .*Residual"),
        (tied, "at '2'.*tie"),
    ],
)
def test_into_is_strict_and_all_or_nothing(path, target, message):
    target = target()
    before = arrays(target)
    with pytest.raises(ls.StructureError, match=message):
        again(path, three(), into=target)
    assert_same_bits(target, before)


def test_into_restores_modes_and_flags_and_gives_the_plain_values(path):
    model, target = blocks(2, dropout=0.5), nnx.eval_shape(lambda: blocks(2, 1, dropout=0.5))
    model.eval()
    ls.freeze(model[0])
    loaded = again(path, {"model": model, "epoch": 7}, into={"model": target, "epoch": 0})
    assert loaded == {"model": target, "epoch": 7}
    assert_same_bits(ls.value_and_grad(square)(target, inputs()), ls.value_and_grad(square)(model, inputs()))


def test_a_lambda_or_a_local_class_saves_its_weights_with_a_warning(path):
    def make(seed, function=lambda x: 2 * jnp.tanh(x)):
        class Local(Block):
            pass

        return ls.Sequential(Local(nnx.Rngs(seed)), function, jax.vmap(jnp.cumsum))

    with pytest.warns(
        UserWarning, match=r"'1' \(<lambda>\), '2' \(cumsum\), '0' \(the local class Local\).*into="
    ):
        ls.save(path, make(0))
    with pytest.raises(ls.CheckpointError, match="into="):
        ls.load(path)
    with pytest.raises(ls.StructureError, match="at '1'"):
        ls.load(path, into=make(1, lambda x: 2 * jnp.sin(x)))
    assert_same_bits(ls.load(path, into=make(1))(inputs()), make(0)(inputs()))


def test_odd_paths(tmp_path):
    path = tmp_path / "not yet" / "modèle [1].safetensors"
    for form in (path, str(path), os.fsencode(path)):
        assert again(form, 3) == 3
    assert os.listdir(path.parent) == [path.name]
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        ls.load(tmp_path / "missing")
    for use in (ls.load, lambda folder: ls.save(folder, 3)):
        with pytest.raises(OSError, match="directory"):
            use(path.parent)
