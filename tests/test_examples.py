"""Runs the short form of each example that needs no download."""

import functools
import re
import runpy
import sys
from pathlib import Path

import pytest

import layerseq as ls

FOLDER = Path(__file__).parent.parent / "examples"
pytestmark = pytest.mark.once


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(name, pattern, *options, short=True):
        """The numbers that `pattern` finds in each matching line of the example's output."""
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(FOLDER)
        monkeypatch.setattr(sys, "argv", [name, *["--short"] * short, *options])
        script = runpy.run_path(str(FOLDER / f"{name}.py"))
        if "main" in script:
            script["main"]()
        output = capsys.readouterr().out
        assert (tmp_path / "out" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        found = [tuple(map(float, match.groups())) for match in re.finditer(pattern, output)]
        assert found, output
        return found

    return run


def test_digits_learns_and_its_idle_head_does_not_change(run):
    [(accuracy,)] = run("digits", r"test accuracy: (\S+)%\nidle head unchanged .*: True")
    assert accuracy > 90


def test_diffusion_is_scanned_learns_and_resumes(run, monkeypatch):
    pauses, fit = [], ls.fit

    def interrupt_once(steps_done, model, history):
        pauses.append(steps_done)
        if pauses == [20, 40, 60]:
            raise KeyboardInterrupt

    monkeypatch.setattr(ls, "fit", functools.partial(fit, callbacks=[interrupt_once]))
    with pytest.raises(KeyboardInterrupt):
        run("diffusion", "")
    pattern = r"(\d+) packed runs[\s\S]*loss: (\S+) -> (\S+) after (\d+) steps"
    [(scans, first, last, steps)] = run("diffusion", pattern)
    assert (scans, steps) == (2, 200)
    assert last < 0.7 * first
    assert pauses[3] in (60, 80)  # A run that began again would pause at 20.


def test_tabular_scores_about_as_well_as_scikit_learn(run):
    [(ours, theirs)] = run("tabular", r"layerseq: (\S+)%\s+scikit-learn: (\S+)%", short=False)
    assert ours > theirs - 3 > 90


def test_multitask_drifts_only_under_zero(run):
    [(skip,), (zero,)] = run("multitask", r"idle drift (\S+);")
    assert skip == 0 < zero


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


@pytest.mark.devices(2)
def test_bayesian_mlp_fits_to_the_noise_under_each_chain_method(run):
    errors = run("bayesian_mlp", r"draws, error (\S+)")
    assert len(errors) == 3
    assert max(errors) < (0.2,)


def test_grow_and_prune_recovers_from_pruning_either_way(run):
    results = run("grow_and_prune", r"(\S+) after pruning, (\S+) at the end; test accuracy (\S+)%")
    assert len(results) == 2
    assert all(last < pruned and accuracy > 85 for pruned, last, accuracy in results)
