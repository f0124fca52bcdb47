"""No site of a program is dropped, merged or misread: each counts as it does in Pyro, or is refused."""

import json

import arviz as az
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose
from pyro import poutine
from pyro.infer.reparam import LocScaleReparam, SplitReparam
from pyro.nn import PyroModule, PyroParam
from scipy import stats

import ppl_hmm as ph
from tests.support.pyro_reference import PI, A, forward_in_logs, tensor, two_levels

Y = tensor(two_levels(60))
EMISSION = dist.Normal(tensor([0, 4]), 1.0)
QUICK = {"method": "laplace", "draws": 20, "seed": 0}
pytestmark = pytest.mark.filterwarnings("ignore::ppl_hmm.ConvergenceWarning")  # of so few draws


def likelihood_of(y, emission=EMISSION):
    return forward_in_logs(PI, A, emission.log_prob(y[:, None])).item()


def known(y):
    return ph.hidden_chain("z", PI, A, EMISSION, obs=y)


def beside(statements):
    def program(y):
        statements(pyro.sample("mu", dist.Normal(0.0, 1.0)))
        known(y)

    return program


@pytest.fixture(autouse=True)
def _empty_store():
    with pyro.get_param_store().scope():
        yield


@pytest.mark.parametrize("value", [3, np.float32(3), (2, 4.0), pd.Series([2, 4])], ids=lambda x: type(x).__name__)
def test_any_numbers_can_be_observed(value):
    def gauge(mu):
        assert pyro.sample("gauge", dist.Normal(mu, 1.0), obs=value) is value

    found, count = ph.fit(beside(gauge), Y, seed=0), np.size(value)
    assert_allclose(found.params["mu"], 3 * count / (count + 1), atol=1e-3)
    expected = likelihood_of(Y) + stats.norm(0.5).logpdf(value).sum()
    assert_allclose(ph.log_likelihood(beside(gauge), Y, {"mu": 0.5}), expected)


def test_an_observation_that_is_no_number_is_refused():
    with pytest.raises(ValueError, match="site 'gauge'"):
        ph.fit(beside(lambda mu: pyro.sample("gauge", dist.Normal(mu, 1.0), obs="high")), Y)


@pytest.mark.parametrize(
    "fix",
    [
        lambda program: poutine.condition(program, {"child": 3.0}),
        lambda program: poutine.replay(
            program, poutine.trace(lambda: pyro.sample("child", dist.Delta(tensor(3)))).get_trace()
        ),
    ],
    ids=["condition", "replay"],
)
def test_a_site_that_a_handler_fixes_informs_its_parent(fix):
    program = fix(beside(lambda mu: pyro.sample("child", dist.Normal(mu, 1.0))))
    assert_allclose(ph.fit(program, Y, seed=0).params["mu"], 1.5, atol=1e-3)


@pytest.mark.parametrize(
    "statements",
    [
        lambda mu: [pyro.factor("twin", -mu * mu) for _ in range(2)],
        lambda mu: [pyro.deterministic("twin", mu + shift) for shift in range(2)],
        lambda mu: [pyro.sample("twin", dist.Normal(mu, 1.0), obs=obs) for obs in (None, mu)],
        lambda mu: [pyro.param("twin", tensor(1)), pyro.sample("twin", dist.Normal(mu, 1.0))],
    ],
    ids=["factors", "deterministic", "unknown and observed", "param and sample"],
)
@pytest.mark.parametrize(
    "call", [ph.fit, ph.sample_posterior, ph.simulate, lambda *given: ph.smooth(*given, {"mu": 0, "twin": 0})]
)
def test_two_sites_of_one_name_are_refused(statements, call):
    with pytest.raises(ValueError, match="two sites are named 'twin'"):
        call(beside(statements), Y)


def test_observed_data_keep_sites_that_are_named_as_their_own_variables():
    program = beside(lambda mu: [pyro.sample(name, dist.Normal(mu, 1.0), obs=1.0) for name in ("z_obs", "weight")])
    observed = ph.sample_posterior(program, Y, **QUICK).observed_data
    assert set(observed.data_vars) == {"z_obs", "z_obs_site", "weight_site"} and observed["z_obs"].size == 60


def test_sites_that_others_determine_are_in_the_results():
    def statements(mu):
        pyro.sample("twice", dist.Delta(2 * pyro.sample("shift", dist.Normal(mu + 3, 2.0))))

    program = poutine.reparam(beside(statements), {"shift": LocScaleReparam(0.0)})
    posterior = ph.sample_posterior(program, Y, **QUICK)
    draws = posterior.posterior
    assert_allclose(draws["shift"], draws["mu"] + 3 + 2 * draws["shift_decentered"])
    assert_allclose(draws["twice"], 2 * draws["shift"])
    for params in (posterior, found := ph.fit(program, Y, seed=0)):
        assert_allclose(ph.log_likelihood(program, Y, params), likelihood_of(Y))
    assert_allclose(ph.log_likelihood(found.model, Y), likelihood_of(Y))


@pytest.mark.parametrize("method", ["map", "mle"])
def test_a_prior_that_a_reparameterisation_moves_is_still_no_evidence(method):
    def program(y):
        loc = pyro.sample("loc", dist.Normal(tensor([0, 3]), 0.3).to_event(1))
        pyro.sample("gauge", dist.Normal(loc, 1.0).to_event(1), obs=tensor([1, 2]))
        ph.hidden_chain("z", PI, A, dist.Normal(loc, 1.0), obs=y)

    split = poutine.reparam(program, dict.fromkeys(["loc", "gauge"], SplitReparam([1, 1], -1)))
    found, expected = (ph.fit(each, Y, method=method, seed=0) for each in (split, program))
    assert_allclose(found.params["loc"], expected.params["loc"], atol=1e-3)
    assert_allclose(found.log_likelihood, expected.log_likelihood, atol=0.01)


@pytest.mark.parametrize("plate", ["sample", "chain", "draw"])
def test_a_plate_may_have_the_name_of_a_dimension_of_draws(plate):
    def program(y):
        with pyro.plate(plate, 2):
            loc = pyro.sample("loc", dist.Normal(tensor([0, 4]), 1.0))
        ph.hidden_chain("z", PI, A, dist.Normal(loc, 1.0), obs=y)

    posterior = ph.sample_posterior(program, Y, **QUICK)
    draws = posterior.posterior["loc"].values
    each = [likelihood_of(Y, dist.Normal(tensor(loc), 1.0)) for loc in draws.reshape(-1, 2)]
    by_hand = xr.Dataset({"loc": (("chain", "draw", "sample"), draws)})
    for params in (posterior, az.extract(posterior, keep_dataset=True), by_hand):
        assert_allclose(ph.log_likelihood(program, Y, params), np.log(np.mean(np.exp(each))))


ROWS, KEPT = Y.reshape(3, 20), torch.tensor([True, False, True])


@pytest.mark.parametrize(
    ("wrap", "plates", "weights"),
    [
        (lambda chain: chain, [3], [1, 1, 1]),
        (lambda chain: chain.mask(KEPT), [3], [1, 0, 1]),
        (lambda chain: chain.expand([3]).to_event(1), [], [1, 1, 1]),
        (lambda chain: chain.expand([3]).mask(KEPT).to_event(1), [2], [2, 0, 2]),
        (lambda chain: chain, [3, 2], [2, 2, 2]),
    ],
    ids=["plate", "masked", "to_event", "all three", "two plates"],
)
def test_a_hidden_markov_site_is_a_chain_however_it_is_wrapped(wrap, plates, weights):
    def program(rows):
        emission = dist.Normal(tensor([0, 1]) * pyro.sample("mu", dist.Normal(0.0, 10.0)), 1.0)
        with pyro.plate_stack("plate", plates[::-1]):
            pyro.sample("y", wrap(ph.HiddenMarkov(PI, A, emission)), obs=rows)

    def expected(mu):
        return np.dot(weights, [likelihood_of(row, dist.Normal(tensor([0, mu]), 1.0)) for row in ROWS])

    assert_allclose(ph.log_likelihood(program, ROWS, {"mu": 4.0}), expected(4.0))
    found = ph.fit(program, ROWS, seed=0)
    assert_allclose(found.log_likelihood, expected(float(found.params["mu"])))
    trace = poutine.trace(poutine.condition(program, {"mu": tensor(4)})).get_trace(ROWS)
    assert_allclose(trace.log_prob_sum(lambda name, _: name == "y"), expected(4.0))


class Halved(ph.HiddenMarkov):
    def log_prob(self, value):
        return super().log_prob(value) / 2


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (lambda y: pyro.sample("y", Halved(PI, A, EMISSION), obs=y), "log_prob of its own"),
        (poutine.uncondition(known), "uncondition"),
        (poutine.block(known, hide=["z_obs_7"]), "hides 'z_obs_7'"),
        (poutine.block(known, hide_types=["observe"]), "hides 'z_obs_0'"),
        (poutine.mask(known, mask=Y > 0), "one value for each sequence"),
    ],
)
def test_what_cannot_be_summed_as_a_chain_is_refused(program, words):
    for call in (ph.log_likelihood, ph.fit):
        with pytest.raises(ValueError, match=words):
            call(program, Y)


def test_a_chain_returns_the_observations_that_pyro_used():
    assert known(Y) is Y and ph.marginalize(known)(Y) is Y
    trace = poutine.trace(poutine.uncondition(known)).get_trace(Y)
    assert trace.nodes["_RETURN"]["value"].tolist() == [trace.nodes[f"z_obs_{t}"]["value"] for t in range(60)]
    trace = poutine.trace(poutine.uncondition(ph.marginalize(known))).get_trace(Y)
    assert trace.nodes["_RETURN"]["value"] is trace.nodes["z"]["value"] is not Y
    assert poutine.condition(known, {"z_obs_1": tensor(9)})(Y).tolist() == [Y[0], 9, *Y[2:]]


@pytest.mark.parametrize(
    "around",
    [
        lambda: poutine.condition(data={"z_3": torch.tensor(1), "mu": tensor(2)}),
        lambda: poutine.do(data={"z_obs_0": tensor(1)}),
        lambda: poutine.scale(scale=3.0),
        lambda: pyro.plate("state", 5, dim=-1),
    ],
    ids=["condition", "do", "scale", "plate"],
)
def test_handlers_around_a_call_neither_reach_it_nor_see_it(around):
    def program(y):
        with pyro.plate("state", 2):
            loc = pyro.sample("mu", dist.Normal(tensor([0, 4]), 1.0))
        ph.hidden_chain("z", PI, A, dist.StudentT(5.0, loc, 1.0), obs=y)

    with around(), poutine.trace() as outer:
        inside = ph.fit(program, Y, seed=0, restarts=1)
    assert not outer.trace.nodes
    assert inside.log_likelihood == ph.fit(program, Y, seed=0, restarts=1).log_likelihood


@pytest.mark.filterwarnings("ignore::ppl_hmm.SlowProgramWarning")
@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.RNN, torch.nn.GRU])
def test_a_float32_recurrent_network_runs_on_data_and_on_unknowns(kind):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = kind(1, 2)

    def program(y, chain=ph.hidden_chain):
        pyro.module("network", network)
        inputs = y.float()[:, None] * pyro.sample("gain", dist.Normal(1.0, 1.0))
        return chain("z", PI, A, dist.Normal(3 * network(inputs)[0], 1.0), y)

    expected = poutine.condition(program, {"gain": torch.tensor(0.5)})(Y[:8], lambda *x: likelihood_of(x[4], x[3]))
    assert_allclose(ph.log_likelihood(program, Y[:8], {"gain": 0.5}), expected, rtol=1e-5)
    found = ph.fit(program, Y[:8], seed=0, restarts=1, max_iter=3, tol=0)
    assert_allclose(ph.log_likelihood(program, Y[:8], found), found.log_likelihood)
    assert network.weight_ih_l0.dtype == torch.float32


def test_a_buffer_that_a_program_closes_over_takes_each_new_value():
    loc = torch.zeros(1, 2)

    def program(y):
        loc[0][1] = pyro.sample("mu", dist.Normal(0.0, 10.0))
        ph.hidden_chain("z", PI, A, dist.Normal(loc[0], 1.0), obs=y)

    found, posterior = ph.fit(program, Y, seed=0), ph.sample_posterior(program, Y, **QUICK)
    assert abs(found.params["mu"] - 4) < 0.5
    each = [likelihood_of(Y, dist.Normal(tensor([0, mu]), 1.0)) for mu in posterior.posterior["mu"].values.ravel()]
    assert_allclose(ph.log_likelihood(program, Y, posterior), np.log(np.mean(np.exp(each))), rtol=1e-6)


WIDE = tensor(np.random.default_rng(0).normal(2, 5, 200))


def spread(y):
    scale = pyro.param("scale", torch.ones(1), constraint=dist.constraints.positive)
    ph.hidden_chain("z", [1.0], [[1.0]], dist.Normal(pyro.sample("mu", dist.Normal(0.0, 100.0)), scale), obs=y)


def test_a_param_that_is_not_in_the_store_is_fitted_and_travels_with_the_posterior(tmp_path):
    posterior = ph.sample_posterior(spread, WIDE, method="laplace", draws=200, seed=0)
    mu, scale = posterior.posterior["mu"].values.ravel(), WIDE.numpy().std()
    assert_allclose(mu.std(), scale / 200**0.5, rtol=0.1)
    assert not list(pyro.get_param_store()) and json.loads(posterior.posterior.attrs["held_params"]) == ["scale"]
    posterior.to_netcdf(path := str(tmp_path / "posterior.nc"))
    each = stats.norm(mu, scale).logpdf(WIDE[:, None]).sum(0)
    assert_allclose(ph.log_likelihood(spread, WIDE, az.from_netcdf(path)), np.log(np.mean(np.exp(each))), rtol=1e-6)
    at_mean = ph.log_likelihood(spread, WIDE, posterior.posterior.mean(("chain", "draw")))
    assert_allclose(at_mean, stats.norm(mu.mean(), scale).logpdf(WIDE).sum(), rtol=1e-6)


@pytest.mark.filterwarnings("error::ppl_hmm.ConvergenceWarning")
def test_all_chains_keep_the_labels_for_which_a_param_was_fitted():
    def program(y):
        loc = pyro.sample("loc", dist.Normal(0.0, 30.0).expand([2]).to_event(1))
        scale = pyro.param("scale", torch.ones(2), constraint=dist.constraints.positive)
        ph.hidden_chain("z", [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], dist.Normal(loc, scale), obs=y)

    noise = 3 * np.random.default_rng(0).normal(size=40)
    posterior = ph.sample_posterior(program, np.r_[noise, 20 + 1.05 * noise], seed=0)
    assert_allclose(posterior.posterior["loc"].mean("draw"), [[noise.mean(), 20 + noise.mean()]] * 4, atol=0.2)


def test_a_param_in_the_store_is_held_there():
    pyro.param("scale", torch.tensor([2.0]), constraint=dist.constraints.positive)
    posterior = ph.sample_posterior(spread, WIDE, method="laplace", draws=200, seed=0).posterior
    assert_allclose(posterior["mu"].std(), 2 / 200**0.5, rtol=0.1)


def test_a_param_with_no_best_value_is_reported():
    def program(y):
        spread = pyro.param("spread", tensor(1), constraint=dist.constraints.positive)
        pyro.sample("effect", dist.Normal(0.0, spread))
        known(y)

    with pytest.warns(ph.DegenerateWarning, match="fitted before sampling"):
        ph.sample_posterior(program, Y, **QUICK)


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = torch.nn.Parameter(torch.zeros(1))

    def forward(self):
        return pyro.module("net", self).log_scale.exp()


class OfPyro(PyroModule):
    def __init__(self):
        super().__init__()
        self.scale = PyroParam(torch.ones(1), dist.constraints.positive)

    def forward(self):
        return self.scale


def spread_by(module):
    return lambda y: ph.hidden_chain(
        "z", [1.0], [[1.0]], dist.Normal(pyro.sample("mu", dist.Normal(0.0, 100.0)), module()), obs=y
    )


@pytest.mark.parametrize("kind", [Plain, OfPyro])
def test_an_untrained_module_is_fitted_and_left_as_it_is(kind):
    posterior = ph.sample_posterior(spread_by(module := kind()), WIDE, method="laplace", draws=200, seed=0)
    assert_allclose(posterior.posterior["mu"].std(), WIDE.std() / 200**0.5, rtol=0.1)
    assert next(module.parameters()).item() == 0


def test_a_module_that_holds_a_fit_is_held_at_it():
    (module := Plain()).log_scale.data.fill_(WIDE.std().log() + 0.01)
    posterior = ph.sample_posterior(spread_by(module), WIDE, **QUICK).posterior
    assert json.loads(posterior["fitted_params"].item()) == {"net$$$log_scale": module.log_scale.tolist()}
