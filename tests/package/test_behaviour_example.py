import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest


@pytest.mark.filterwarnings("error::ppl_hmm.ConvergenceWarning")
def test_the_example_finds_the_six_behaviours(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path / "behaviour.png")])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "behaviour.py"))
    plt.close("all")
    printed = capsys.readouterr().out
    assert "States used: 6 of" in printed
    assert float(re.search(r"([\d.]+)% of the frames", printed)[1]) > 98
    assert (tmp_path / "behaviour.png").stat().st_size > 10_000
