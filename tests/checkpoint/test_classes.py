"""Loading an object whose class has changed since the save."""

import runpy

import pytest

import layerseq as ls
from layerseq.checkpoint.classes import require_not_grown

SOURCE = """
from flax import nnx

class Gain(nnx.Module):
    scale = 1.0

    def __init__(self, scaled=False):
        self.linear = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        {}
"""
SOMETIMES = "if scaled: self.scale = 2.0"


@pytest.fixture
def define(tmp_path):
    def define(line):
        file = tmp_path / f"layers{len(list(tmp_path.iterdir()))}.py"
        file.write_text(SOURCE.format(line))
        return runpy.run_path(str(file), run_name="layers")["Gain"]

    return define


@pytest.mark.parametrize("line", ["self.scale = 2.0", "self.scale, _ = 2.0, 0", SOMETIMES])
def test_a_class_that_has_gained_an_attribute_is_refused(line, define, tmp_path):
    ls.save(tmp_path / "file", define("")())
    with pytest.raises(ls.CheckpointError, match=r"Gain now has the attribute 'scale'.*ls\.assign"):
        ls.load(tmp_path / "file", allow=[define(line)])


def test_an_attribute_that_only_some_objects_get_is_no_change(define, tmp_path):
    gain = define(SOMETIMES)
    ls.save(tmp_path / "file", [gain(), gain(scaled=True)])
    assert [loaded.scale for loaded in ls.load(tmp_path / "file", allow=[define(SOMETIMES)])] == [1, 2]


def test_what_a_constructor_sets_on_another_object_is_no_attribute_of_its_own(define, tmp_path):
    ls.save(tmp_path / "file", define("")())
    assert ls.load(tmp_path / "file", allow=[define("self.linear.precision = None")]).scale == 1


def test_without_a_record_only_an_attribute_that_every_object_gets_is_missed(define):
    require_not_grown(define(SOMETIMES), ["linear"], None)
    with pytest.raises(ls.CheckpointError, match="'scale'"):
        require_not_grown(define("self.scale = 2.0"), ["linear"], None)
