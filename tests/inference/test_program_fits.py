import copy
import itertools
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from pyro.nn import PyroModule, PyroParam
from threadpoolctl import threadpool_info

import ppl_hmm as ph
from models.dirichlet import dirichlet
from models.neural_emission import NeuralEmission
from ppl_hmm.inference.lbfgs import covariance_root
from tests.support.pyro_reference import PI, SEEN, A, small_program, tensor, two_levels

pytestmark = pytest.mark.filterwarnings("error::ppl_hmm.SlowProgramWarning", "error::ppl_hmm.ConvergenceWarning")


def with_factor(program):
    """The same density, but no longer plain."""
    return lambda data: (program(data), pyro.factor("nothing", torch.zeros(())))


def vague(y, states=2):
    pi = pyro.sample("pi", dist.Dirichlet(torch.ones(states)))
    moves = pyro.sample("A", dist.Dirichlet(torch.ones(states, states)).to_event(1))
    with pyro.plate("state", states):
        loc, scale = pyro.sample("loc", dist.Normal(0.0, 1e7)), pyro.sample("scale", dist.HalfCauchy(1e3))
    ph.hidden_chain("z", pi, moves, dist.Normal(loc, scale), obs=y)


@pytest.mark.parametrize(("low", "gap"), [(0, 4), (1e3, 4), (1e6, 1e3), (-5e4, 10), (0, 1e-5)])
def test_default_starts_find_the_optimum_of_em_in_any_units(low, gap):
    y = two_levels(low=low, gap=gap)
    found, expected = (ph.fit(model, y, method="mle", seed=1) for model in (vague, ph.HMM(2, emission=ph.Normal())))
    assert [found.log_likelihood, found.aic, found.bic] == pytest.approx(
        [expected.log_likelihood, expected.aic, expected.bic], abs=1e-3
    )
    np.testing.assert_allclose(found.params["loc"], expected.params["loc"], atol=gap / 1000)
    assert found.converged and (np.diff(found.history) >= 0).all()
    assert ph.log_likelihood(found.model, y) == pytest.approx(found.log_likelihood)
    assert ph.log_likelihood(vague, y, found) == pytest.approx(found.history[-1])


@pytest.mark.parametrize("alpha", [0.5, 1.0, 3.0])
def test_map_has_no_jacobian_unless_a_concentration_is_below_one(alpha):
    def program(data):
        moves = pyro.sample("moves", dist.Dirichlet(torch.full((2, 2), alpha)).to_event(1))
        ph.hidden_chain("z", PI, moves, dist.Categorical(torch.eye(2)), obs=data)

    data, counts = [0, 0, 0, 1, 1, 0, 0, 1], np.array([[3, 2], [1, 1]]) + alpha - (alpha >= 1)
    by_em, by_gradients = ph.fit(program, data), ph.fit(with_factor(program), data, tol=1e-10)
    for found in (by_em, by_gradients):
        np.testing.assert_allclose(found.params["moves"], counts / counts.sum(1, keepdims=True), atol=1e-4)
    assert by_gradients.history[-1] == pytest.approx(by_em.history[-1])


def test_a_recognised_program_takes_the_steps_of_em():
    start = {"start": [0.5, 0.5], "moves": [[0.6, 0.4], [0.3, 0.7]], "emits": [[0.5, 0.3, 0.2], [0.2, 0.3, 0.5]]}
    model, options = ph.HMM(2, emission=ph.Categorical()), {"method": "mle", "max_iter": 4, "tol": 0}
    expected = ph.fit(model, SEEN, init=dict(zip(["pi", "A", "B"], start.values())), **options)
    found, general = (ph.fit(p, SEEN, init=start, **options) for p in (small_program, with_factor(small_program)))
    np.testing.assert_allclose(found.history, expected.history)
    np.testing.assert_allclose(found.params["emits"], expected.params["B"])
    assert len(general.history) == 5 and general.history[0] == pytest.approx(expected.history[0])


def mixed(y, centres=None):
    moves = pyro.sample("moves", dist.Dirichlet(torch.full((2, 2), 2.0)).to_event(1))
    shares = pyro.sample("shares", dist.Dirichlet(torch.full((2, 2), 0.5)).to_event(1))
    mu = pyro.sample("mu", (centres or dist.Normal(0.0, 20.0)).expand([2, 2]).to_event(2))
    v = pyro.sample("v", dist.InverseGamma(2.0, 1.0).expand([2, 2]).to_event(2))
    pyro.deterministic("mean", (shares * mu).sum(1))
    ph.hidden_chain("z", PI, moves, dist.MixtureSameFamily(dist.Categorical(shares), dist.Normal(mu, v.sqrt())), obs=y)


def four_levels():
    y = two_levels(low=-3, gap=2) + 9 * (two_levels(seed=1) > 2)
    y[7] = np.nan
    return y


@pytest.mark.parametrize("method", ["map", "mle"])
def test_a_mixture_reaches_by_em_the_optimum_of_its_gradients(method):
    y, start = four_levels(), {"moves": A, "shares": A, "mu": [[-3, -1], [6, 8]], "v": 0.5}
    by_em, general = (ph.fit(p, y, method=method, init=start, tol=1e-9) for p in (mixed, with_factor(mixed)))
    assert "compiled" not in vars(by_em._problem.density)
    assert_allclose(by_em.history[[0, -1]], general.history[[0, -1]])
    for name, value in general.params.items():
        assert_allclose(by_em.params[name], value, atol=1e-3)
    assert ph.log_likelihood(mixed, y, general) == pytest.approx(general.log_likelihood, abs=1e-9)
    assert ph.fit(mixed, y, method=method, seed=0).history[-1] > general.history[-1] - 3  # pi tells the states apart
    with warnings.catch_warnings(action="ignore", category=ph.ConvergenceWarning):  # the run is short
        assert ph.sample_posterior(mixed, y, method="gibbs", draws=20, seed=0).posterior.attrs["method"] == "gibbs"


@pytest.mark.filterwarnings("error")
def test_a_mixture_is_fitted_without_stray_warnings():
    assert ph.fit(mixed, four_levels(), method="mle", seed=0).converged  # some of its starts collapse
    assert ph.fit(mixed, four_levels(), init={"mu": [[-3, -1], [6, 8]]}, seed=0).converged  # by gradients
    assert ph.fit(mixed, np.ones(30), seed=0).params["mean"] == pytest.approx([1, 1], abs=1.01)


@pytest.mark.filterwarnings("error")
def test_a_prior_that_was_expanded_outside_the_program_is_compiled():
    def fitted(prior):
        def program(y):
            ph.hidden_chain("z", PI, A, dist.Normal(tensor([0, 4]), pyro.sample("s", prior.to_event(1))), obs=y)

        return ph.fit(program, two_levels(), seed=0).params["s"]

    assert_allclose(fitted(dist.Gamma(2.0, 1.0).expand([2])), fitted(dist.Gamma(tensor([2, 2]), 1.0)), 1e-4)


def test_a_mixture_keeps_the_supports_of_other_priors():
    found = ph.fit(
        lambda y: mixed(y, dist.Gamma(2.0, 0.2)), four_levels(), method="mle", restarts=1, max_iter=30, tol=0
    )
    assert found.params["mu"].min() >= 0


def test_a_covariance_that_is_made_from_a_sites_factor_is_not_that_site():
    def program(y):
        lower = torch.linalg.cholesky(pyro.sample("S", ph.InverseWishart(4.0, torch.eye(2)).expand([2]).to_event(1)))
        ph.hidden_chain("z", PI, A, dist.MultivariateNormal(A, lower.mT @ lower), obs=y)

    with pytest.raises(ValueError, match="covariance to be a constant, or a sampled site"):
        ph.sample_posterior(program, two_levels().reshape(-1, 2), method="gibbs")


def test_truth_values_are_symbols():
    flips = torch.tensor(SEEN) > 0
    assert_allclose(*(ph.fit(small_program, seen, seed=0).history for seen in (flips, flips.double())))


def test_init_keeps_its_order_and_a_short_run_says_so():
    y = two_levels()
    assert ph.fit(vague, y, init={"loc": [4, 0]}, seed=0).params["loc"] == pytest.approx([4, 0], abs=0.3)
    with pytest.warns(ph.ConvergenceWarning, match="max_iter=2"):
        assert not ph.fit(vague, y, init={"loc": [9, 0]}, max_iter=2).converged
    with pytest.raises(ValueError, match=r"init\['scale'\]"):
        ph.fit(vague, y, init={"scale": [-1, 1]})
    with pytest.raises(ValueError, match="'mu'"):
        ph.fit(vague, y, init={"mu": 0})


def test_a_collapsing_scale_is_reported():
    y = np.concatenate([two_levels(60), np.full(30, 20.0)])
    with pytest.warns(ph.DegenerateWarning, match="scale"):
        assert not ph.fit(vague, y, method="mle", init={"loc": [2, 20], "scale": [2, 1]}, seed=0).converged


def test_impossible_data_are_named():
    def program(data):
        moves = pyro.sample("A", dist.Dirichlet(torch.ones(2, 2)).to_event(1))
        ph.hidden_chain("z", [1, 0], moves, dist.Categorical(torch.eye(2)), obs=data)

    for model in (program, with_factor(program)):
        with pytest.raises(ValueError, match="step 0: impossible"):
            ph.fit(model, [1, 0])


class Scales(PyroModule):
    def __init__(self):
        super().__init__()
        self.scale = PyroParam(torch.ones(2), dist.constraints.positive)
        self.loc = torch.nn.Parameter(torch.zeros(2))

    def forward(self, y):
        moves = pyro.param("A", torch.rand(2, 2).softmax(-1), constraint=dist.constraints.simplex)
        ph.hidden_chain("z", [0.5, 0.5], moves, dist.Normal(self.loc, self.scale), obs=y)


def test_params_are_learned_within_their_constraints():
    y, program, before = two_levels(), Scales(), set(pyro.get_param_store().keys())
    found, expected = ph.fit(program, y, seed=0), ph.fit(ph.HMM(2, [0.5, 0.5], None, ph.Normal()), y, method="mle")
    for name in ("A", "loc", "scale"):
        np.testing.assert_allclose(found.params[name], expected.params[name], atol=2e-3)
    assert ph.log_likelihood(program, y, found) == pytest.approx(expected.log_likelihood)
    assert set(pyro.get_param_store().keys()) == before and not program.loc.any()


def test_a_module_is_learned_and_left_as_it_was():
    rng, states = np.random.default_rng(0), np.arange(300) // 30 % 2
    x = rng.uniform(-2, 2, 300)
    data = torch.tensor(x).float(), torch.tensor(np.where(states, 3 + np.sin(2 * x), -x * x) + rng.normal(0, 0.2, 300))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        program = NeuralEmission()
    before = copy.deepcopy(program.state_dict())
    found = ph.fit(program, data, restarts=3, tol=1e-3, seed=0)
    assert found.params["scale"] == pytest.approx([0.2, 0.2], abs=0.05)
    for path in (ph.viterbi(program, data, found).path, ph.viterbi(found.model, data).path):
        assert abs((path == states).mean() - 0.5) == 0.5
    assert all(torch.equal(before[name], value) for name, value in program.state_dict().items())
    assert all(parameter.grad is None for parameter in program.parameters())


def test_an_hmm_without_conjugate_priors_keeps_its_names():
    y, wide = two_levels(), dist.StudentT(3.0, 0.0, 1e3)
    moves = [[None, None, 0], [None, None, None], [0.5, 0.5, 0]]
    found = ph.fit(ph.HMM(list("abc"), [0.5, 0.5, 0], moves, ph.Normal(ph.Partial([0, None, 50], wide))), y, seed=0)
    assert list(found.params) == ["pi", "A", "loc", "scale"] and found.free_parameters == 7
    assert found.params["A"][0, 2] == 0 and found.params["loc"] == pytest.approx([0, 4, 50], abs=0.3)
    assert set(ph.viterbi(found.model, y).states) == {"a", "b"}
    again = ph.fit(found.resolved, y, init=found)
    assert again.history[0] == pytest.approx(found.history[-1], abs=1e-4)


def test_an_hmm_with_moves_by_step_is_fitted():
    y = two_levels(100)
    by_step, steady = (ph.fit(ph.HMM(2, PI, moves, ph.Normal()), y, seed=0) for moves in (A.expand(100, 2, 2), A))
    assert by_step.history[-1] == pytest.approx(steady.history[-1], abs=1e-4)
    assert ph.log_likelihood(by_step.model, y) == pytest.approx(steady.log_likelihood, abs=1e-2)


def test_a_branch_runs_eagerly_with_the_same_answer_and_its_line():
    def program(y, branches=True):
        loc = pyro.sample("loc", dist.Cauchy(tensor([0, 4]), 1.0).to_event(1))
        if branches and loc[0] > 1e6:
            loc = loc / 2
        ph.hidden_chain("z", PI, A, dist.Normal(loc, 1.0), obs=y)

    y = two_levels(60)
    with pytest.warns(ph.SlowProgramWarning, match=r"loc\[0\] > 1e6") as caught:
        slow = ph.fit(program, y, restarts=2, seed=0)
    assert caught[0].filename == __file__
    assert slow.params["loc"] == pytest.approx(ph.fit(lambda y: program(y, False), y, seed=0).params["loc"], abs=1e-3)


@pytest.mark.parametrize("verb", [ph.fit, ph.sample_posterior])
@pytest.mark.parametrize("failing_call", [0, 1, 2])
def test_a_users_error_arrives_with_their_traceback(verb, failing_call):
    calls = itertools.count()

    def program(data):
        dirichlet(data)
        return 1 / (next(calls) < failing_call)

    with pytest.raises(ZeroDivisionError) as caught:
        verb(with_factor(program), [0, 1, 5])
    assert caught.traceback[-1].name == "program"


def test_a_discrete_unknown_is_refused():
    with pytest.raises(ValueError, match=r"'coin'.*discrete"):
        ph.fit(lambda data: (pyro.sample("coin", dist.Bernoulli(0.5)), dirichlet(data)), [0, 1])


@pytest.mark.parametrize("seed", range(3))
def test_default_starts_find_the_published_optimum_under_a_vague_prior(published, seed):
    def program(counts):
        pi = pyro.sample("pi", dist.Dirichlet(torch.ones(3)))
        moves = pyro.sample("A", dist.Dirichlet(torch.ones(3, 3)).to_event(1))
        rate = pyro.sample("rate", dist.LogNormal(0.0, 100.0).expand([3]).to_event(1))
        ph.hidden_chain("z", pi, moves, dist.Poisson(rate), obs=counts)

    counts = np.loadtxt(published / "earthquakes/earthquakes.csv", delimiter=",", skiprows=1)[:, 1]
    assert ph.fit(program, counts, method="mle", seed=seed).log_likelihood == pytest.approx(-328.5275, abs=1e-3)


def test_measuring_curvature_leaves_the_threads_of_blas_as_they_were():
    before = threadpool_info()
    root = covariance_root(lambda x: (-2 * x @ x, -4 * x), np.ones(50), np.ones(50))
    np.testing.assert_allclose(root @ root.T, np.eye(50) / 4, atol=1e-8)
    assert threadpool_info() == before


LEVELS = np.repeat([0.0, 8.0, 4.0, 0.0, 4.0, 8.0], 10) + np.random.default_rng(0).normal(size=60)
HEAVY = dist.StudentT(4.0, 4.0, 10.0)


@pytest.mark.parametrize("seed", range(3))
def test_symmetric_states_with_a_partly_fixed_A_come_in_order_of_mean(seed):
    model = ph.HMM(3, A=np.where(np.eye(3), 0.8, None).tolist(), emission=ph.Normal(HEAVY, [1, 1, 1]))
    fit = ph.fit(model, LEVELS, seed=seed)
    assert_allclose(fit.params["loc"], [0, 4, 8], atol=0.6)
    assert ph.log_likelihood(model, LEVELS, fit) == pytest.approx(fit.log_likelihood)
    with warnings.catch_warnings(action="ignore", category=ph.ConvergenceWarning):
        drawn = ph.sample_posterior(model, LEVELS, method="laplace", draws=25, seed=seed).posterior
    assert_allclose(drawn["loc"].mean("draw"), [[0, 4, 8]] * 4, atol=0.7)


def test_a_fixed_entry_adds_nothing_to_the_objective():
    model = ph.HMM(3, [1 / 3] * 3, 0.1 + 0.7 * np.eye(3), ph.Normal(ph.Partial([0, None, None], HEAVY), [1, 1, 1]))
    fit = ph.fit(model, LEVELS, seed=0)
    log_prior = HEAVY.log_prob(torch.tensor(fit.params["loc"][1:])).sum().item()
    assert fit.history[-1] == pytest.approx(fit.log_likelihood + log_prior)


def test_observations_that_lose_their_gradient_are_not_taken_for_constants():
    def program(levels):
        loc = pyro.sample("loc", dist.Normal(torch.zeros(2), 10.0).to_event(1))
        moves = torch.full((2, 2), 0.5)
        ph.hidden_chain("z", moves[0], moves, dist.Normal(loc, 1.0), obs=ph.Sequences(levels - loc[0]))

    with pytest.raises(ValueError, match="would lose their gradient"):
        ph.fit(program, torch.tensor(LEVELS))


@pytest.mark.parametrize(("method", "seed"), [("map", 1), ("mle", 0)])
def test_every_component_of_a_mixture_reaches_data_that_are_far_from_its_prior(method, seed):
    def program(y):
        loc = pyro.sample("loc", dist.Normal(0.0, 30.0).expand([2, 2]).to_event(2))
        scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0).expand([2, 2]).to_event(2))
        weights = pyro.sample("weights", dist.Dirichlet(torch.ones(2, 2)).to_event(1))
        ph.hidden_chain("z", PI, A, dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(loc, scale)), obs=y)

    means = [[50, 56], [75, 85]]
    truth = ph.HMM(2, PI, A, ph.Mixture(ph.Normal(means, 1), 2, np.full((2, 2), 0.5)))
    fit = ph.fit(program, ph.simulate(truth, 300, seed=3).observations, method=method, seed=seed)
    assert_allclose(np.sort(fit.params["loc"], None), np.ravel(means), atol=0.5)
