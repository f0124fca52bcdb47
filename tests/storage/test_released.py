"""What a release has stored opens whole, and gives the answers that it gave then. Only public names are used."""

import json
import tarfile

import arviz as az
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ppl_hmm as ph
from tests.storage.released import LENGTH, STORED, Own, cases, data_of, of_fit, priors, streamed, verbs

FOLDER, CASES = STORED / "0.1.0", cases()
ANSWERS, FRAME = json.loads((FOLDER / "answers.json").read_text()), pd.read_csv(FOLDER / "data.csv")
# The release took its von Mises density from torch, whose Bessel function is off by up to 3e-8 a step.
TOLERANCE = dict.fromkeys(ANSWERS, 1e-9) | {"independent": 1e-7}


def with_answers(kind):
    return pytest.mark.parametrize("name", [name for name, answers in ANSWERS.items() if kind in answers])


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(FOLDER / "files.tar.xz") as archive:
        for member in archive:
            (folder / member.name).write_bytes(archive.extractfile(member).read())

    def open_one(name, kind):
        if kind == "posterior":
            return az.from_netcdf(str(folder / f"{name}.nc"))
        return ph.load(folder / f"{name}.{kind}.json", distributions=[Own])

    return open_one


def assert_same(found, expected, tolerance, place="answer"):
    if isinstance(expected, dict):
        assert set(found) == set(expected), place
        for key in expected:
            assert_same(found[key], expected[key], tolerance, f"{place}[{key!r}]")
    elif isinstance(expected, str | bool):
        assert found == expected, place
    else:
        assert np.shape(found) == np.shape(expected), place
        assert_allclose(found, expected, rtol=tolerance, atol=tolerance, err_msg=place)


@with_answers("fit")
def test_a_fit_keeps_its_estimate(name, opened, tmp_path):
    assert_same(of_fit(fit := opened(name, "fit")), ANSWERS[name]["fit"], 1e-14)
    assert repr(fit) and len(fit.summary())
    ph.save(fit, path := tmp_path / "again.json")
    assert_same(of_fit(ph.load(path, distributions=[Own])), ANSWERS[name]["fit"], 1e-14)


@with_answers("fixed")
def test_models_and_fits_give_the_same_answers_on_new_data(name, opened):
    model, new, expected = opened(name, "model"), data_of(CASES[name], FRAME[LENGTH:]), ANSWERS[name]["fixed"]
    if "fit" not in ANSWERS[name]:
        return assert_same(verbs(model, new), expected, TOLERANCE[name])
    fit = opened(name, "fit")
    for each, params in ((CASES[name].model, fit), (model, fit), (fit.model, None), (opened(name, "fixed"), None)):
        assert_same(verbs(each, new, params), expected, TOLERANCE[name])


@with_answers("priors")
def test_a_fit_keeps_the_priors_that_it_used(name, opened):
    model, few = opened(name, "fit").resolved, data_of(CASES[name], FRAME[LENGTH : LENGTH + 4])
    for expected in ANSWERS[name]["priors"]:
        # Priors that were given as Python numbers hold float32.
        assert_same(priors(model, few, {site: own["value"] for site, own in expected.items()}), expected, 1e-6)


@with_answers("posterior")
def test_a_posterior_gives_the_same_answers_on_new_data(name, opened):
    posterior, new = opened(name, "posterior"), data_of(CASES[name], FRAME[LENGTH:])
    for model in [CASES[name].model, *([opened(name, "fit").resolved] if "fit" in ANSWERS[name] else [])]:
        assert_same(verbs(model, new, posterior), ANSWERS[name]["posterior"], TOLERANCE[name])


@with_answers("stream")
def test_a_stream_still_finds_its_columns_and_times(name, opened):
    for kind, expected in zip(("fit", "posterior"), ANSWERS[name]["stream"]):
        assert_same(streamed(opened(name, "model"), opened(name, kind), FRAME[LENGTH:]), expected, TOLERANCE[name])
