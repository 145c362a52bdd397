"""Generated programs give the results of plain Python, JAX and Optax. Their parts are in `programs/`.

`make fuzz` sets LAYERSEQ_FUZZ to run many more of them. To run a failed one again, give what was printed to
`check`.
"""

import os
import random
import traceback

import jax
import numpy as np
import pytest

from tests.compiler.runtime.programs import actual
from tests.compiler.runtime.programs.description import Program, draw
from tests.compiler.runtime.programs.reference import Reference

COUNT = int(os.environ.get("LAYERSEQ_FUZZ", 0))
SEEDED = range(47, 72)


def check(program):
    """Raises if layerseq and the reference differ, or if the reference has diverged and so proves nothing."""
    unwatched = 1.5 if program.sweep else 1.0
    with jax.enable_x64(True):
        expected = Reference(program, unwatched).run()
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(expected)), "the reference diverged"
        results = actual.run(program, unwatched)
    copy = expected.pop("copy", None)
    for name, value in expected.items():
        assert_equal(name, results[name], value)
    for reading in results.get("copies", []):
        assert_equal("the copy", reading, copy)


def assert_equal(name, result, expected):
    for got, wanted in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert got.shape == wanted.shape, f"{name} has shape {got.shape}, not {wanted.shape}"
        if not np.allclose(got, wanted, rtol=1e-9, atol=1e-9):
            raise AssertionError(f"{name} is {got.tolist()}, not {wanted.tolist()}")


def in_short(error):
    """The error of a callback has a whole traceback in its message."""
    lines = "".join(traceback.format_exception_only(error)).splitlines()
    if len(lines) > 4:
        lines = [*lines[:2], "...", lines[-1]]
    return "\n    ".join(lines)


@pytest.mark.parametrize("part", range(2 if COUNT else 1))
def test_generated_programs_equal_plain_jax(part, monkeypatch):
    if part == 0:  # These small programs then take the path of wide ones.
        monkeypatch.setattr("layerseq.compiler.runtime.holding._FEWEST_BYTES_REUSED", 0)
    seeds = random.SystemRandom().sample(range(2**32), COUNT) or SEEDED
    failures = []
    for done, seed in enumerate(seeds, 1):
        program = draw(seed)
        try:
            check(program)
        except Exception as error:
            failures.append(f"seed {seed}: {program}\n    {in_short(error)}")
            print(failures[-1], flush=True)  # A later program may end the process.
        if done % 100 == 0:  # Each compiled program holds memory mappings, of which there are only so many.
            jax.clear_caches()
    print(f"{len(seeds) - len(failures)} programs held")
    if failures:
        pytest.fail(f"{len(failures)} programs failed:\n" + "\n".join(failures), pytrace=False)


def test_a_reference_that_diverges_fails_the_check():
    with pytest.raises(AssertionError, match="the reference diverged"):
        check(Program(("norm",) * 3, way="jvp", loop="in a scan", zero_row=True))


def test_the_seeded_programs_sweep_over_a_float_in_a_shared_helper():
    assert sum(draw(seed).helper and draw(seed).sweep for seed in SEEDED) >= 2
