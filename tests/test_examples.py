"""Runs the short form of each example that needs no download, as a user would run it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(tmp_path):
    def run(name, pattern, *options, plots=True):
        """The numbers that `pattern` finds in each matching line of the example's output."""
        command = [sys.executable, FOLDER / f"{name}.py", *["--short"] * plots, *options]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert not plots or (tmp_path / "out" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        found = [tuple(map(float, match.groups())) for match in re.finditer(pattern, done.stdout)]
        assert found, done.stdout
        return found

    return run


def test_digits_learns_and_its_idle_head_keeps_its_bits(run):
    [(accuracy,)] = run("digits", r"test accuracy: (\S+)%\nidle head kept its bits .*: True")
    assert accuracy > 90


def test_unused_sibling_keeps_its_bits(run):
    [(first, last)] = run("unused_sibling", r"loss: (\S+) -> (\S+)\n.*\n.* kept its bits: True", plots=False)
    assert last < first / 10


def test_multitask_drifts_only_under_zero(run):
    [(skip,), (zero,)] = run("multitask", r"idle drift (\S+);")
    assert skip == 0 < zero


def test_grow_and_prune_ends_with_three_blocks(run):
    [(accuracy,)] = run("grow_and_prune", r"now 8 blocks\n.* now 3 blocks\n.* with 3 blocks: (\S+)%")
    assert accuracy > 80


def test_neural_process_raises_its_log_density(run):
    [(first, last)] = run("neural_process", r"per target: (\S+) -> (\S+)", "--sets", "3")
    assert last > first


def test_flow_has_a_density_that_integrates_to_one(run):
    [(first, last, integral)] = run("flow", r"(\S+) -> (\S+)\nintegral of the density: (\S+)")
    assert last < first
    assert integral == pytest.approx(1, abs=0.02)


def test_ensemble_spreads_away_from_the_data(run):
    [(near, far)] = run("ensemble", r"spread: (\S+) at the data, (\S+) at the edges")
    assert far > 3 * near


def test_bayesian_mlp_fits_to_the_noise_under_each_chain_method(run):
    errors = run("bayesian_mlp", r"draws, error (\S+)")
    assert len(errors) == 3
    assert max(errors) < (0.2,)
