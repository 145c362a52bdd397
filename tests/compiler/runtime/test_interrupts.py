import ctypes
import faulthandler
import os
import signal
import sys

import pytest

from layerseq.upstream.signals import uninterrupted

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


@pytest.fixture
def arrived():
    """The signals that a Python handler of SIGUSR1 has seen."""
    numbers = []
    before = signal.signal(signal.SIGUSR1, lambda number, _: numbers.append(number))
    yield numbers
    signal.signal(signal.SIGUSR1, before)


def test_a_handler_runs_when_the_outermost_block_ends(arrived):
    handler = signal.getsignal(signal.SIGUSR1)
    with uninterrupted():
        with uninterrupted():
            signal.raise_signal(signal.SIGUSR1)
        assert arrived == []
    assert arrived == [signal.SIGUSR1]
    assert signal.getsignal(signal.SIGUSR1) is handler


def test_a_handler_in_c_works_in_the_block_and_after_it(arrived, tmp_path):
    path = tmp_path / "dumps"
    with path.open("w") as file:
        faulthandler.register(signal.SIGUSR1, file, all_threads=False, chain=True)
        try:
            with uninterrupted():
                signal.raise_signal(signal.SIGUSR1)
                assert arrived == []
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert path.read_text().count("most recent call first") == 2
    assert len(arrived) == 2


class LinuxAction(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_char * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's struct sigaction")
def test_system_calls_still_restart(arrived):
    def restarts():
        action = LinuxAction()
        ctypes.CDLL(None).sigaction(signal.SIGUSR1, None, ctypes.byref(action))
        return bool(action.flags & 0x10000000)  # SA_RESTART

    assert not restarts()
    signal.siginterrupt(signal.SIGUSR1, False)
    with uninterrupted():
        assert restarts()
    assert restarts()
