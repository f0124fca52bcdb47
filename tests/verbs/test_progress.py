"""Bars show after a second, or as `progress` says."""

import inspect

import pytest

import ppl_hmm as ph
from ppl_hmm import progress
from tests.support.common import GAUSSIAN, quick_posterior, simulated, unknown

MODEL, Y = unknown(GAUSSIAN), simulated(GAUSSIAN, 60)
CALLS = {
    "fit": lambda **wanted: ph.fit(MODEL, Y, seed=0, **wanted),
    "sample_posterior": lambda **wanted: quick_posterior(MODEL, Y, **wanted),
    "smooth": lambda **wanted: ph.smooth(MODEL, Y, quick_posterior(MODEL, Y, progress=False), **wanted),
    "compare": lambda **wanted: ph.compare({"two": MODEL}, Y, seed=0, draws=20, **wanted),
}


@pytest.mark.filterwarnings("ignore::ppl_hmm.ConvergenceWarning")
@pytest.mark.parametrize("verb", CALLS)
def test_progress_rules_every_bar_within_a_verb(verb, capsys, monkeypatch):
    CALLS[verb](progress=True)
    assert "/s" in capsys.readouterr().err
    monkeypatch.setattr(progress, "_DELAY", 0)
    CALLS[verb]()
    assert "/s" in capsys.readouterr().err
    CALLS[verb](progress=False)
    assert not capsys.readouterr().err


def test_a_quick_fit_shows_nothing(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY", 1e3)
    CALLS["fit"]()
    assert not capsys.readouterr().err


def test_every_verb_takes_it():
    verbs = [getattr(ph, name) for name in ph.__all__ if name.islower() and not name.startswith(("plot_", "_"))]
    lacking = {verb.__name__ for verb in verbs if "progress" not in inspect.signature(verb).parameters}
    assert lacking == {"hidden_chain", "load", "marginalize", "parameters_at", "save"}
