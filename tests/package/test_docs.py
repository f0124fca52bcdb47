"""The manual and the main example run as written."""

import inspect
import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pyro
import pytest

import ppl_hmm as ph

ROOT = Path(__file__).parents[2]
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


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_between_pages_lead_somewhere():
    links = [
        (page.parent / path if path else page, anchor)
        for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
        for path, anchor in re.findall(r"\]\((?=[\w./-]+\.\w+[#)]|#)([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8"))
    ]
    assert any(anchor for _, anchor in links)
    assert [(path, at) for path, at in links if not path.exists() or (at and at not in anchors_in(path))] == []


def test_the_reference_has_every_public_name_with_its_arguments():
    listed = dict(
        re.findall(r"^\| `(\w+)(\(.*?\))?` \|", (ROOT / "docs/reference.md").read_text("utf-8"), re.MULTILINE)
    )
    assert set(ph.__all__) - set(listed) == {"__version__"}
    for name in filter(listed.get, ph.__all__):
        own = inspect.signature(getattr(ph, name)).parameters.values()
        shown = [each.replace(annotation=each.empty) for each in own if each.name not in ("_", "validate_args")]
        assert name + listed[name] == name + str(inspect.Signature(shown))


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
