"""The manual and the main example run as written."""

import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pyro
import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text("utf-8"))
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pyro.get_param_store().scope():
        yield
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_code_block_runs(page):
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], page, "exec"), namespace)


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [
        (page, link) for page in pages for link in re.findall(r"\]\((?!http)([\w./-]+\.\w+)", page.read_text("utf-8"))
    ]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


@pytest.mark.filterwarnings("error::ppl_hmm.ConvergenceWarning")
def test_the_main_example_finds_the_vowels(capsys):
    runpy.run_path(str(ROOT / "examples" / "vowels.py"))
    printed = capsys.readouterr().out
    vowels, consonants = (
        set(re.search(rf"\({kind}\) prefers: (.*)", printed)[1].split()) for kind in ("vowel", "consonant")
    )
    assert set("aeio") <= vowels
    assert set("bcdflmnrstvw") <= consonants
    assert "CVCCVC CVCCVC" in printed
    assert "r_hat" in printed
    assert Path("vowels.png").stat().st_size > 10_000
