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
