"""A port that any release has saved still gives PyTorch's outputs, and needs no PyTorch for that."""

import pytest

import layerseq as ls
from layerseq.checkpoint.file import FORMAT
from tests.checkpoint.zoo import FIXTURES
from tests.helpers import assert_close


@pytest.mark.parametrize("number", range(3, FORMAT + 1))
def test_a_saved_port_gives_what_pytorch_gave(number):
    ports = ls.load(FIXTURES / f"format-{number}-ports.safetensors")
    assert ports
    for model, x, expected in ports:
        assert_close(model(x), expected, 1e-4)
