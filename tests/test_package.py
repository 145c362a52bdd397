"""The shape of the package: which way imports point, what they load, and what is public."""

import ast
import graphlib
import inspect
import re
import sys

import optax
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import ROOT, linear, run_python

# From the bottom up. A part imports only itself and the parts before it.
ORDER = [
    *(
        "version",
        "errors",
        "upstream",
        "arrays",
        "devices",
        "readonly",
        "generators",
        "paths",
        "packing",
        "compiler",
    ),
    *("containers", "ported", "autodiff", "inspection", "optim", "checkpoint", "training", "addressing"),
    "porting",
]
LEAVES = ["flows", "resizing", "testing"]
PACKAGES = [ls, ls.flows, ls.testing]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)


def sources():
    return [path for path in (ROOT / "layerseq").rglob("*.py") if path != ROOT / "layerseq" / "__init__.py"]


def test_imports_point_down():
    upward = []
    for path in sources():
        part = path.relative_to(ROOT / "layerseq").parts[0].removesuffix(".py")
        allowed = {part, *(ORDER if part in LEAVES else ORDER[: ORDER.index(part)])}
        own = [name for name in imports_of(path) if name.startswith(("layerseq", "."))]
        upward += [(path.name, name) for name in own if name.split(".")[1] not in allowed]
    assert not upward


def test_nothing_goes_round_the_compilers_door():
    door = ls.compiler.__all__
    outside = [
        path for path in (ROOT / "layerseq").rglob("*.py") if "compiler" not in path.relative_to(ROOT).parts
    ]
    used = {name for path in outside for name in imports_of(path) if name.startswith("layerseq.compiler")}
    assert used == {f"layerseq.compiler.{name}" for name in door}
    assert all(f"`{name}`" in ls.compiler.__doc__ for name in door)


def test_only_the_optimizer_touches_its_own_attributes():
    fields = r"\._(options|wide|signature|skeleton|edited|store|link|clock|bookmark)\b"
    touching = {path.name for path in sources() if re.search(rf"(?<!self){fields}", path.read_text())}
    assert not touching


def test_within_training_the_run_knows_the_step_and_the_step_the_data():
    order = ["data", "step", "run"]
    upward = [
        (path.name, name)
        for level, folder in enumerate(order)
        for path in (ROOT / "layerseq" / "training" / folder).glob("*.py")
        for name in imports_of(path)
        if name.startswith("layerseq.training") and name.split(".")[2] not in order[: level + 1]
    ]
    assert not upward


def test_no_modules_import_each_other_even_for_types():
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in sources()}
    imported = {
        module: {prefix for name in imports_of(path) for prefix in (name, name.rpartition(".")[0])}
        for module, path in modules.items()
    }
    order = list(graphlib.TopologicalSorter(imported).static_order())
    assert order.index("layerseq.compiler.loop.trainer") < order.index("layerseq.training.run.run")


def test_an_optimizer_shows_only_what_the_manual_has():
    optimizer = ls.Optimizer(linear(), optax.sgd(0.1))
    shown = {name for name in dir(optimizer) if name[0] != "_"} - set(dir(nnx.Pytree))
    assert shown == {
        "accumulate",
        "averaged",
        "hyperparams",
        "mask",
        "reset",
        "scale",
        "set_state",
        "state_of",
        "sync",
        "tx",
        "unused",
        "update",
        "wrt",
    }


def test_no_private_module_of_another_library_is_imported():
    names = {name for path in sources() for name in imports_of(path)}
    private = {name for name in names if re.search(r"(^|\.)_(?!_)", name) and not name.startswith("layerseq")}
    # Each has its reason in upstream/, and tests/upstream notices if it moves.
    assert private == {"_signal"}


def test_importing_layerseq_loads_no_extra():
    loaded = run_python("-c", "import sys, layerseq; print(*sys.modules)").split()
    assert "flax" in loaded
    extras = {"equinox", "hypothesis", "matplotlib", "numpyro", "sklearn", "torch", "transformers"}
    assert extras.isdisjoint(loaded)
    assert {"layerseq.flows", "layerseq.testing"}.isdisjoint(loaded)


def test_names_that_load_on_first_use_act_like_the_others(tmp_path):
    path = tmp_path / "flow.safetensors"
    ls.save(path, ls.Sequential(ls.flows.Cumsum()))
    script = f"""
import layerseq as ls
assert set(ls.__all__) <= set(dir(ls)) and not hasattr(ls, "sumary")
print(type(ls.load({str(path)!r})[0]).__name__)
from layerseq import *
print(flows.__name__, testing.__name__)
"""
    assert run_python("-c", script).split()[-3:] == ["Cumsum", "layerseq.flows", "layerseq.testing"]


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.__name__)
def test_no_name_is_public_by_accident(package):
    public = {name for name, value in vars(package).items() if name[0] != "_" and not inspect.ismodule(value)}
    assert public == {name for name in package.__all__ if f"{package.__name__}.{name}" not in sys.modules}


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.__name__)
def test_public_functions_describe_each_argument(package):
    functions = {
        name: value for name in package.__all__ if inspect.isfunction(value := getattr(package, name))
    }
    functions.pop("fit_ensemble", None)  # It refers to `fit` for the keywords that they share.
    missing = [
        (name, argument)
        for name, function in functions.items()
        for argument in inspect.signature(function).parameters
        if not re.search(rf"^ +\**{argument}: ", function.__doc__, re.MULTILINE)
    ]
    assert functions
    assert not missing
