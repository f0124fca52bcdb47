"""What is saved comes back exactly, and what was not saved by us is refused."""

import datetime
import decimal
import json
import os
import pickle
import random
import re
import tracemalloc

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import ppl_hmm as ph
from tests.storage.damage import FRAME, STORED, damaged, places_in, samples
from tests.support import workflow_cases as cases
from tests.support.common import GAUSSIAN, WEATHER, A, tensor
from tests.support.workflow_cases import NORMAL, case, data_of


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.json"


def again(thing, path, **options):
    """Saved and loaded; saving that gives the same bytes."""
    ph.save(thing, path)
    first, loaded = path.read_bytes(), ph.load(path, **options)
    ph.save(loaded, path)
    assert path.read_bytes() == first and repr(loaded) == repr(thing)
    return loaded


@pytest.mark.parametrize("name", cases.MODELS)
def test_known_models(name, path):
    assert ph.log_likelihood(again(case(name)[0], path), data_of(name)) == ph.log_likelihood(
        case(name)[0], data_of(name)
    )


def test_probabilities_keep_every_bit(path):
    rng = np.random.default_rng(0)
    model = ph.HMM(
        30, rng.dirichlet([0.1] * 30), rng.dirichlet([1] * 30, 30), ph.Categorical(rng.dirichlet([1] * 99, 30))
    )
    for name, site in again(model, path).parameters.items():
        assert_array_equal(site.values, model.parameters[name].values)


@pytest.mark.parametrize(
    "model",
    [
        ph.HMM(2),
        ph.HMM(2, emission=ph.Categorical(unknown="missing")),
        ph.HMM(3, A=ph.Partial([[None, None, 0], [0, None, None], [0, 0, 1]], dist.Dirichlet(torch.ones(3) / 3))),
        ph.HMM(2, A=[A, A, A], emission=ph.Normal([0, None], variance=dist.InverseGamma(2.0, 0.1))),
        ph.HMM(2, emission=ph.MultivariateNormal(covariance=ph.InverseWishart(4.0, torch.eye(2)))),
        ph.HMM(2, emission=ph.MultivariateNormal(covariance="diagonal")),
        ph.HMM(2, emission=ph.MultivariateNormal(covariance=ph.Shared())).resolve(FRAME[["y", "x"]]),
        ph.HMM(["a", "b"], "stationary", emission=ph.Poisson({"b": 2, "a": 1})),
        ph.HMM(3, emission=ph.Emission(dist.Multinomial), durations=ph.Emission(dist.NegativeBinomial)),
        ph.HMM(2, emission=ph.Emission(dist.Multinomial)).resolve(np.array([[1, 2, 0], [0, 3, 0], [1, 1, 1]])),
        ph.HMM(2, A=ph.Formula("I((x - 1) ** 2) + I((w - 1) ** 2) + I((x - 1) ** 3) + (a + b + c) ** 2")),
        ph.HMM(2, emission=ph.Emission(dist.Binomial, total_count=7, logits=None)),
        ph.HMM(3, A=ph.Partial([[None, None, 0], [0, None, None], [None, 0, None]], ph.Formula("x + (1 | site)"))),
        ph.HMM(2, emission=ph.Mixture(ph.Normal(scale=ph.Shared()), 3), durations=ph.Poisson()).resolve(FRAME["y"]),
        ph.HMM(2, emission=ph.Normal(ph.Shared(ph.Formula("bs(x, df=4) * C(site) + I(x**5) + (x | site)")))).resolve(
            ph.Sequences(FRAME, columns="y")
        ),
    ],
)
def test_models_with_unknowns(model, path):
    loaded = again(model, path)
    assert type(loaded) is type(model) and list(loaded.parameters) == list(model.parameters)
    for ours, theirs in zip(loaded.parameters.values(), model.parameters.values()):
        assert_array_equal(ours.values, theirs.values)


@pytest.mark.parametrize(
    "prior",
    [
        dist.LogNormal(0.1, 0.3),
        torch.distributions.HalfCauchy(tensor([1.0, 2.0])),
        dist.Gamma(2.0, 3.0).expand([2]).to_event(1),
        dist.Uniform(0.1, 9.0),
        dist.Weibull(1.0, 2.0),
        dist.FoldedDistribution(dist.StudentT(3.0)),
        dist.TransformedDistribution(dist.Beta(2.0, 3.0), [dist.transforms.AffineTransform(0.0, 5.0)]),
        dist.MixtureSameFamily(dist.Categorical(logits=tensor([0, 1])), dist.Gamma(tensor([1, 9]), 1.0)),
        dist.ImproperUniform(dist.constraints.positive, (), ()),
        ph.FlatInLogs(2.0),
    ],
)
def test_priors(prior, path):
    model, values = ph.HMM(2, emission=ph.Poisson(prior)), tensor([0.5, 3.0])
    assert_array_equal(again(model, path).emission.rate.log_prob(values), model.emission.rate.log_prob(values))


def test_names_of_any_kind(path):
    names = [
        *[
            "<b>",
            "$x$",
            "é\n\U0001f3b2",
            "7.5x",
            2**70,
            0.1,
            np.inf,
            True,
            b"\xff",
            ("a", (1, None)),
            frozenset({1, 2}),
        ],
        *[datetime.date(2020, 1, 2), pd.Timestamp("2021-03-04 05:06", tz="Europe/Paris"), pd.Period("2020Q1")],
        *[pd.Interval(0, 1.5), pd.Timedelta("1h"), decimal.Decimal("0.30")],
    ]
    loaded = again(ph.HMM(names, emission=ph.Categorical(symbols=names)), path)
    for found in (loaded.states, loaded.emission.symbols):
        assert list(found) == names and list(map(type, found)) == list(map(type, names))


@pytest.mark.parametrize("model", [NORMAL, ph.HMM(2, "stationary", emission=ph.Normal(ph.Formula("C(site) + lag(y)")))])
def test_a_fit(model, path):
    data, later = ph.Sequences(FRAME, columns="y"), ph.Sequences(FRAME[1::2], columns="y")
    fit = ph.fit(model, data, seed=0)
    loaded = again(fit, path)
    assert (loaded.aic, loaded.bic, loaded.converged, loaded.method) == (fit.aic, fit.bic, fit.converged, fit.method)
    assert_array_equal(loaded.history, fit.history)
    pd.testing.assert_frame_equal(loaded.summary(), fit.summary(), check_exact=True)
    assert repr(loaded.resolved) == repr(fit.resolved)
    expected = ph.log_likelihood(model, later, fit)
    assert ph.log_likelihood(model, later, loaded) == ph.log_likelihood(loaded.model, later) == expected


def test_the_files_of_version_1_still_load():
    fit, data = ph.load(STORED / "fit_v1.json"), ph.Sequences(FRAME, columns="y")
    assert list(fit.model.states) == ["<b>", "$x$"] and fit.standard_errors
    assert_allclose(ph.log_likelihood(fit.model, data), fit.log_likelihood, rtol=1e-9)
    assert_allclose(np.exp(ph.log_likelihood(ph.load(STORED / "weather_v1.json"), ["walk", "shop", "clean"])), 0.033612)
    model = ph.load(STORED / "structured_v1.json")
    assert {"step_zero_mass", "step_mixture_weights", "durations_rate"} < set(model.parameters)


class Laplace(dist.Laplace):
    pass


def test_a_class_of_one_s_own_must_be_passed(path):
    model = ph.HMM(2, emission=ph.Emission(Laplace, loc=Laplace(0.0, 1.0)))
    assert again(model, path, distributions=[Laplace]).emission.kind is Laplace
    with pytest.raises(ValueError, match=r"'Laplace'.*distributions="):
        ph.load(path)


def edited(**emission):
    def edit(text):
        stored = json.loads(text)
        del stored["sha256"]
        stored["model"]["emission"] |= emission
        return json.dumps(stored)

    return edit


def with_loc(loc):
    return edited(family="Normal", parameters={"loc": loc, "scale": {}})


def with_prior(name, **arguments):
    arguments = {k: {"tensor": v, "dtype": "float64"} if isinstance(v, list) else v for k, v in arguments.items()}
    return with_loc({"prior": {"distribution": name, "arguments": arguments}})


def formula(text):
    return with_loc({"formula": {"text": text, "coef": {}, "scale": {}}})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: "", "empty"),
        (lambda text: text[: len(text) // 2], "not valid JSON"),
        (lambda text: "[" * 10**6, "not valid JSON"),
        (lambda text: '{"a": 1}', "not a file of ph.save"),
        (lambda text: pickle.dumps(WEATHER), "pickle"),
        (lambda text: b"\x89HDF\r\n", "from_netcdf"),
        (lambda text: text.replace('"version": 2', '"version": 3'), "version 3, newer.*Upgrade"),
        (lambda text: text.replace("rain", "rail"), "checksum"),
        (lambda text: text.replace("0.7", "0.9"), "sum to 1"),
        (lambda text: text.replace('"states"', '"slates"'), "lacks the entry 'states'"),
        (edited(family="os.system"), "no family"),
        (edited(family="Mixture", components=10**12), "expected a size"),
        (with_prior("eval"), "no distribution"),
        (with_prior("LKJCholesky", dim=10**9), "size past"),
        (formula("open('made_by_the_file', 'w')"), "expected columns"),
        (formula("*".join("abcdefghijklmnopqrstuvwxyz")), "too many terms"),
        (formula("(a + b + c) ** 99"), "too many terms"),
        (formula("(a + b + c) ** 99 + d ** 00"), "too many terms"),
        (formula("a ** (99 + b)"), "too many terms"),
        (formula("x + " * 10**4 + "x"), "at most 10000 characters"),
        (formula(r"scale(x, '\x22')"), "without quotes"),
        (formula("""scale(x, "'")"""), "without quotes"),
        *[
            (formula(f"I(x * {n})"), "finite number below")
            for n in ("9**9**9", "I(9)**I(9)**I(9)", "(9**99)**99", "(1/0)")
        ],
        *[(formula(f"I({n})"), "expected columns") for n in ("1 << 10**11", "'a' * 10**11", "[x] * 10**11", "C(9)**9")],
        *[(formula(text), "at most 200") for text in ("bs(x, df=10**9)", "poly(x, 10**9)", "bs(x, degree=999)")],
        (formula("poly(a, 99):poly(b, 99):poly(c, 99)"), "too many terms"),
        (formula("I(" * 999 + "x" + ")" * 999), "cannot be read"),
        (with_prior("LKJCholesky", dim=9999, concentration=[1.0] * 9999), "more than 16,777,216 entries"),
        (with_prior("LowRankMultivariateNormal", loc=[0], cov_factor=[[1] * 9999], cov_diag=[1]), "more than 16,"),
        (with_prior("Normal", loc=[[0]] * 9999, scale=[1] * 9999), "more than 16,"),
        (with_loc({"values": {"a": [0, 1], "b": [0]}}), "rows of one length"),
        (with_loc({"values": [0, float("nan")]}), "not JSON compliant"),
        (with_loc({"names": [[0, 1], [0, 1]]}), "no values under them"),
    ],
)
def test_bad_files_are_named_with_the_cause(change, cause, path):
    ph.save(WEATHER, path)
    content = change(path.read_text())
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ValueError, match=rf"model\.json: .*{cause}"):
        ph.load(path)


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_file_is_refused_by_name_or_gives_a_working_model(seed, path):
    rng, outcomes = random.Random(seed), set()
    for stored, data in rng.choices(samples(), k=150):
        path.write_text(json.dumps(damaged(stored, rng)))
        try:
            loaded = ph.load(path)
        except ValueError as error:
            assert str(error).startswith(f"{path}: ") and len(str(error)) < len(str(path)) + 500
            outcomes.add("refused")
            continue
        assert again(loaded, path)._repr_html_()
        try:
            pyro.poutine.trace(getattr(loaded, "model", loaded)).get_trace(data)
            outcomes.add("ran")
        except ValueError as error:  # it is now the model of other data
            assert re.match(r"(data|params|emission|A|loc)\b|Expected parameter", str(error))
    assert outcomes == {"refused", "ran"}


@given(st.data())
def test_a_changed_byte_or_a_cut_never_changes_the_model_in_silence(tmp_path_factory, data):
    path, raw = tmp_path_factory.getbasetemp() / "bytes.json", (STORED / "fit_v1.json").read_bytes()
    place = data.draw(st.integers(0, len(raw) - 1))
    path.write_bytes(
        raw[:place] + data.draw(st.binary(max_size=2)) + data.draw(st.sampled_from([raw[place + 1 :], b""]))
    )
    try:
        assert repr(ph.load(path)) == repr(ph.load(STORED / "fit_v1.json"))
    except ValueError as error:
        assert str(error).startswith(f"{path}: ")


PIECES = ["x", "site", "9", "99", "10**9", "1e300", "'a'", "[9]", "pi", "None", "Sum", "lag(y)", "__import__('os')"]
FORMS = [f"({{}} {sign} {{}})" for sign in ("+", "*", "**", "%", "<<", "@", "==", "is", ":")]
FORMS += ["I({} ** {})", "I({} * {})", "C({}, {})", "bs({}, df={})", "poly({}, {})", "abs({}) + exp({})", "cr({}, {})"]


@given(st.recursive(st.sampled_from(PIECES), lambda part: st.builds(str.format, st.sampled_from(FORMS), part, part)))
def test_any_formula_is_refused_or_is_applied_in_little_memory(text):
    ph.Formula("x:site")  # imports the parser
    tracemalloc.start()
    try:
        ph.HMM(2, emission=ph.Normal(ph.Formula(text))).resolve(ph.Sequences(FRAME, columns="y"))
    except ValueError as error:
        assert re.match(r"Formula\(|loc\b", str(error))
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 2**26


def test_an_unknown_entry_is_refused_at_every_level(path):
    for stored, _ in samples():
        for holder in {id(each): each for each, _ in places_in(stored) if isinstance(each, dict)}.values():
            holder["stray"] = {}
            path.write_text(json.dumps(stored))
            del holder["stray"]
            with pytest.raises(ValueError, match=r"model\.json: cannot be read"):
                ph.load(path)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"sha256"', '"sha"', "unknown entry 'sha' among"),
        ('"prior"', '"priors"', "unknown entry 'priors' among"),
        ('"states"', '"site": {}, "states"', "unknown entry 'site'"),
        ('"family"', '"columns": ["y"], "family"', "unknown entry 'columns'"),
        ('"variance"', '"scale": {"values": 1}, "variance"', "scale"),
        ('"pi"', '"A": {}, "pi"', "'A' is repeated"),
    ],
)
def test_an_entry_that_would_be_passed_over_is_named(old, new, cause, path):
    ph.save(ph.HMM(2, emission=ph.Normal(variance=dist.InverseGamma(2.0, 1.0))), path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ValueError, match=cause):
        ph.load(path)


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    ph.save(WEATHER, path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        ph.save(GAUSSIAN, path)
    assert list(ph.load(path).states) == ["rain", "sun"] and list(path.parent.iterdir()) == [path]


def test_what_a_file_cannot_hold(path):
    for thing, message in ((cases.program, "A program is code"), (ph.HMM([object(), 1]), "a file cannot hold")):
        with pytest.raises(TypeError, match=message):
            ph.save(thing, path)
    assert not path.exists()
