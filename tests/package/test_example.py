import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def test_the_example_finds_the_great_moderation(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path / "cycle.png")])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "business_cycle.py"))
    plt.close("all")
    printed = capsys.readouterr().out
    assert printed.index("two regimes") < printed.index("one regime")
    assert re.search(r"1984Q\d +volatile +calm", printed)
    assert re.search(r"2009Q1: .* volatile with (0\.9|1\.0)", printed)
    assert (tmp_path / "cycle.png").stat().st_size > 10_000


def test_the_study_finds_what_drives_the_moves(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path / "study.png")])
    study = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "daily_activity.py"))
    plt.close("all")
    assert study["best"] == study["candidates"][-1] and "marginal log-likelihood" in capsys.readouterr().out
    moves = study["moves"].query("state == 'resting'")
    assert study["true_moves"](moves["hour"], moves["heat"])[0].between(moves["lower"], moves["upper"]).all()
    assert (tmp_path / "study.png").stat().st_size > 10_000
