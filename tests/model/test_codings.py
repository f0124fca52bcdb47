"""What a formula has learned is checked wherever it comes from, and no text of it is ever run."""

import builtins
import json
import time

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from formulaic import model_matrix
from formulaic.utils import stateful_transforms
from numpy.testing import assert_allclose
from scipy import stats

import ppl_hmm as ph

FRAME = pd.DataFrame({"y": np.sin(np.arange(42.0)), "x": np.arange(42.0) ** 1.5 / 9 + 1, "site": list("abc") * 14})
DATA = ph.Sequences(FRAME, columns="y")


def regression(text):
    return ph.HMM(1, emission=ph.Normal(ph.Formula(text), 1.0))


@pytest.mark.parametrize(
    "text",
    [
        "I(center(x) * center(x))",
        "I(scale(x) ** 2 - scale(x)) + scale(x)",
        "I(standardize(center(x) ** 2) + center(x)):site",
        "C(center(x) * center(x) > 20)",
        "scale(bs(x, df=4)) + poly(x, 2, raw=True)",
        "center(poly(log(x), 2)) + cc(x, df=3, constraints='center')",
        "bs(x, knots=(5, 9), degree=1) + C(site, Treatment('b')) + 2:I(-x % 3 >= 1)",
        "cr(x, df=4, constraints='center') * C(site, Sum)",
    ],
)
def test_a_part_of_the_data_is_coded_as_the_library_codes_the_whole(text, tmp_path, monkeypatch):
    matrix = np.asarray(model_matrix(text, FRAME), float)
    params = {"loc_coef": np.cos(np.arange(matrix.shape[1]))[None]}
    expected = stats.norm.logpdf(FRAME["y"], matrix @ params["loc_coef"][0])[30:33].sum()
    monkeypatch.setattr(stateful_transforms, "eval", lambda *_: pytest.fail("a factor was run"), raising=False)
    ph.save(regression(text).resolve(DATA), path := tmp_path / "model.json")
    assert_allclose(ph.log_likelihood(ph.load(path), ph.Sequences(FRAME[30:33], columns="y"), params), expected)


CALL = "I(__import__('builtins').__dict__.update(was_run=1))"
DAMAGES = {
    "levels": lambda fixed, _: fixed["levels"].update({CALL: ["a"]}),
    r"levels \{'site': \[\[": lambda fixed, _: fixed["levels"].update(site=[["a"]]),
    "transforms": lambda fixed, _: fixed["transforms"].update({CALL: {}}),
    r"transforms \{\}": lambda fixed, _: fixed.pop("transforms"),
    "transforms .*__import__": lambda fixed, _: fixed["transforms"]["bs(x, df=4)"].update(knots=CALL),
    r"transforms .*'knots': \[0.5": lambda fixed, _: fixed["transforms"]["bs(x, df=4)"].update(knots=[0.5] * 999),
    "transforms .*bs": lambda fixed, _: fixed["transforms"]["bs(x, df=4)"].pop("knots"),
    "means": lambda fixed, _: fixed["means"].pop(),
    "terms": lambda fixed, _: fixed.update(terms=[CALL, 1]),
    "groups": lambda _, grouped: grouped["groups"].append("a"),
    "lacks the entry 'groups'": lambda _, grouped: grouped.pop("groups"),
    "unknown entry 'level'": lambda fixed, _: fixed.update(level={}),
}


def write_posterior(path, coding):
    shapes = {"loc_coef": (1, 7), "loc_site_scale": (1, 1), "loc_site_z": (3, 1, 1)}
    variables = {
        name: (("chain", "draw", *[f"{name}_{axis}" for axis in range(len(shape))]), np.ones((1, 2, *shape)))
        for name, shape in shapes.items()
    }
    xr.Dataset(variables, {"coding": [coding]}).to_netcdf(path, group="posterior", engine="h5netcdf")
    return az.from_netcdf(str(path))


@pytest.mark.parametrize("cause", DAMAGES)
def test_a_coding_that_the_formula_could_not_have_learned_is_refused(cause, tmp_path):
    model = regression("bs(x, df=4) + site + (1 | site)")
    ph.save(model.resolve(DATA), path := tmp_path / "model.json")
    stored = json.loads(path.read_text())
    codings = stored["model"]["codings"]
    assert np.isfinite(ph.log_likelihood(model, DATA, write_posterior(tmp_path / "sound.nc", json.dumps(codings))))
    DAMAGES[cause](*codings["loc"])
    path.write_text(json.dumps({key: value for key, value in stored.items() if key != "sha256"}))
    with pytest.raises(ValueError, match=f"coding of loc does not match.*{cause}"):
        ph.load(path)
    with pytest.raises(ValueError, match=f"coding of loc does not match.*{cause}"):
        ph.log_likelihood(model, DATA, write_posterior(tmp_path / "damaged.nc", json.dumps(codings)))
    assert not hasattr(builtins, "was_run")


@pytest.mark.parametrize("coding", ["{", "[" * 10**5, "[]", 3, '{"loc": 3}', '{"loc": [3]}'], ids="{!r:.12}".format)
def test_a_coding_of_any_other_shape_is_refused(coding, tmp_path):
    with pytest.raises(ValueError, match=r"params: .*coding"):
        ph.log_likelihood(regression("x"), DATA, write_posterior(tmp_path / "damaged.nc", coding))


NAMES = [f"a{number}" for number in range(900)]


@pytest.mark.parametrize(
    "text",
    [
        *[sign.join(NAMES) for sign in ("/", ":", " %in% ")],
        *[left * 1500 + "x" + right * 1500 for left, right in (("(", ")"), ("log(", ")"), ("[", "]"), ("(x+", ")"))],
        *[f"I({inside})" for inside in ("-" * 9000 + "x", "x" + "**1" * 3000, "x+" * 1500 + "x")],
    ],
    ids="{:.12}".format,
)
def test_a_deep_formula_is_refused_at_once(text):
    began = time.process_time()
    with pytest.raises(ValueError, match=r"nested (too deeply|1,500 deep)"):
        ph.Formula(text)
    assert time.process_time() - began < 3


@pytest.mark.parametrize(
    ("text", "message"),
    [("lag(x, 10000000)", "limit of 1,000,000 steps"), ("center(x, _state=[1])", "expected columns")],
)
def test_what_no_formula_may_ask(text, message):
    with pytest.raises(ValueError, match=message):
        ph.Formula(text)
