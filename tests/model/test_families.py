"""What is particular to single parts: priors, symmetry, truncation, the two routes to a fit, and errors."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from pyro.infer import Predictive
from scipy import stats
from scipy.special import logsumexp

import ppl_hmm as ph
from ppl_hmm.inference.dispatch import problem_for
from tests.support.common import quick_posterior
from tests.support.structured_cases import CASES

pytestmark = pytest.mark.filterwarnings("error::ppl_hmm.SlowProgramWarning")


@pytest.mark.parametrize("method", ["map", "mle"])
@pytest.mark.parametrize(
    "name", ["mixture", "diagonal", "shared covariance", "vector regression", "autoregression", "multinomial"]
)
def test_em_reaches_the_mode_of_the_declared_density(name, method):
    case = CASES[name]
    data = case.read(case.simulated([120, 60], seed=3), weights=[1, 2.5])
    fit, problem = ph.fit(case.model, data, method=method, seed=0, tol=1e-9), problem_for(case.model, data, method)
    assert "density" not in vars(fit._problem)  # so EM did it
    value, slope = problem.density.new_evaluator()(problem.density.locate(problem.to_sites(fit.params))[0])
    assert value == pytest.approx(fit.history[-1], abs=1e-6)
    assert np.abs(slope).max() < 0.01


@pytest.mark.parametrize("method", ["map", "mle"])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_em_fits_multinomials_in_mixtures_and_around_fixed_entries(method, is_mixed):
    probs = np.array([[[0.2, 0.7, 0.1], [0.2, 0.1, 0.7]], [[0.9, 0.05, 0.05], [0.5, 0.25, 0.25]]])
    rng, states = np.random.default_rng(0), np.arange(300) // 15 % 2
    y = rng.multinomial(rng.integers(5, 30, 300), probs[states, rng.integers(2, size=300)]).astype(float)
    y[::17] = np.nan
    emission = ph.Emission(dist.Multinomial, probs=None if is_mixed else [[0.2, None, None], [None] * 3])
    model = ph.HMM(2, [0.5, 0.5], emission=ph.Mixture(emission) if is_mixed else emission)
    fit, problem = ph.fit(model, y, method=method, seed=0, tol=1e-9), problem_for(model, y, method)
    assert "density" not in vars(fit._problem) and (is_mixed or fit.params["probs"][0, 0] == 0.2)
    value, slope = problem.density.new_evaluator()(problem.density.locate(problem.to_sites(fit.params))[0])
    assert value == pytest.approx(fit.history[-1], abs=1e-6)
    assert np.abs(slope).max() < 0.01


def test_leaps_reach_the_optimum_of_plain_em_in_fewer_updates():
    truth = {"pi": [0.5, 0.5], "A": [[0.8, 0.2], [0.3, 0.7]], "probs": [[0.3, 0.3, 0.4], [0.4, 0.35, 0.25]]}
    model = ph.HMM(2, emission=ph.Emission(dist.Multinomial, total_count=9))
    y = ph.simulate(model, 1000, truth, seed=0).observations
    quick, plain = (ph.fit(model, y, init=truth, **stop) for stop in ({}, {"tol": 0, "max_iter": 2000}))
    assert quick.history[-1] == pytest.approx(plain.history[-1], abs=1e-5) and np.diff(quick.history).min() > -1e-9
    assert plain.history[2 * len(quick.history)] < plain.history[-1] - 1e-5


def test_a_multinomial_keeps_its_zeros_and_refuses_what_is_no_count():
    probs = np.array([[0.5, 0.5, 0.0], [0.2, 0.3, 0.5]])
    model = ph.HMM(2, [0.4, 0.6], np.eye(2), ph.Emission(dist.Multinomial, total_count=4, probs=probs))
    for counts in ([1, 3, 0], [1, 1, 1], [0, 0, 0]):
        expected = np.log(stats.multinomial.pmf(counts, sum(counts), probs) @ [0.4, 0.6])
        assert ph.log_likelihood(model, np.array([counts, [np.nan] * 3])) == pytest.approx(expected)
    for counts in ([1, 4, 0], [-1, 2, 1], [0.5, 0.5, 1], [-0.5, 0, 0]):
        with pytest.raises(ValueError, match="step 1: expected a value inside the support"):
            ph.log_likelihood(model, np.array([[1, 1, 1], counts]))


def test_a_state_too_narrow_for_em_is_still_fitted():
    rng = np.random.default_rng(0)
    y = np.concatenate([rng.normal(0, 1e-5, (60, 2)), rng.normal(50, 5, (60, 2))])
    fit = ph.fit(ph.HMM(2, emission=ph.DiagonalNormal()), y, method="mle", seed=0)
    assert_allclose(fit.params["scale"], [y[:60].std(0), y[60:].std(0)], 1e-2)


def semi_markov_likelihood(y, rates, means):
    """By the segment recursion, which truncates nothing."""
    sums = np.vstack([[0, 0], stats.norm.logpdf(y[:, None], means).cumsum(0)])
    begins, stay = np.full((len(y) + 1, 2), np.log(0.5)), stats.poisson(rates)
    for end in range(1, len(y) + 1):
        draws = end - 1 - np.arange(end)[:, None]
        law = stay.logpmf(draws) if end < len(y) else stay.logsf(draws - 1)
        begins[end] = logsumexp(begins[:end] + law + sums[end] - sums[:end], 0)[::-1]
    return logsumexp(begins[-1])


@pytest.mark.parametrize("stays", [[4, 6, 3, 5] * 10, [4, 6, 45, 5] * 3])
def test_truncation_is_checked_even_where_a_stay_is_far_too_long(stays):
    y = np.random.default_rng(0).normal(8 * np.repeat(np.arange(len(stays)) % 2, stays))
    model = ph.HMM(2, [0.5, 0.5], emission=ph.Normal([0, 8], 1), durations=ph.Poisson([3, 5]))
    assert ph.log_likelihood(model, y) == pytest.approx(semi_markov_likelihood(y, [3, 5], [0, 8]), abs=1e-8)


def test_a_fit_follows_stays_as_far_as_they_need():
    rng = np.random.default_rng(0)
    stays = 1 + rng.poisson([10, 45] * 8)
    y = rng.normal(5 * np.repeat(np.arange(16) % 2, stays))
    fit = ph.fit(ph.HMM(2, [0.5, 0.5], emission=ph.Normal([0, 5], 1), durations=ph.Poisson()), y, method="mle", seed=0)
    assert_allclose(fit.params["durations_rate"], [10, 45], 0.2)
    assert fit.log_likelihood == pytest.approx(
        semi_markov_likelihood(y, fit.params["durations_rate"], [0, 5]), abs=1e-5
    )


def test_geometric_stays_are_a_markov_chain():
    y, A = [0, 3, None, 7, 6, 1, 12, 0], np.array([[0.7, 0.2, 0.1], [0.3, 0.6, 0.1], [0.1, 0.4, 0.5]])
    leave = 1 - A.diagonal()
    ends, stays = (A - np.diag(A.diagonal())) / leave[:, None], ph.Emission(dist.Geometric, probs=leave)
    plain, semi = (
        ph.HMM(3, "stationary", a, ph.Poisson([1, 5, 9]), durations=d) for a, d in ((A, None), (ends, stays))
    )
    assert_allclose(ph.smooth(semi, y).probs, ph.smooth(plain, y).probs, atol=1e-9)
    assert_allclose(ph.backward(semi, y), ph.backward(plain, y), atol=1e-9)


def test_stays_can_be_listed_and_can_depend_on_covariates():
    listed = ph.HMM(2, [1, 0], emission=ph.Poisson([1, 5]), durations=ph.Categorical([[0, 1, 0], [0, 0, 1]]))
    assert ph.simulate(listed, 11, seed=0).path.tolist() == [0, 0, 1, 1, 1, 0, 0, 1, 1, 1, 0]
    case = CASES["durations"]
    frame = case.simulated([30], seed=0).assign(x=2.0)
    model = ph.HMM(2, case.values["pi"], emission=ph.Normal([0, 4], [1, 1.5]), durations=ph.Poisson(ph.Formula("x")))
    found = ph.log_likelihood(model, case.read(frame), {"durations_rate_coef": np.log([[3, 1], [1.5, 2]])})
    assert found == pytest.approx(ph.log_likelihood(case.model, case.read(frame), case.values))


def test_a_stationary_start_keeps_its_digits_and_its_zeros():
    rare = ph.HMM(3, "stationary", [[0.5, 0.5, 0], [0, 1, 1e-30], [0, 3e-30, 1]], ph.Poisson([1, 2, 3]))
    assert_allclose(rare.pi, [0, 0.75, 0.25], 1e-14)


def test_the_stationary_posterior_is_the_exact_one():
    """Here the first state is evidence about A, which a conjugate update would miss."""
    data = ph.Sequences([[0, 0]] * 6 + [[1, 1]], labels=[[0, 0]] * 6 + [[1, 1]])
    model = ph.HMM(2, "stationary", dist.Dirichlet(torch.ones(2)), ph.Categorical(np.eye(2)))
    found = ph.sample_posterior(model, data, seed=0).posterior["A"].mean(["chain", "draw"])[1, 0]
    a, b = np.meshgrid(*[np.linspace(0.001, 0.999, 500)] * 2)
    density = (b * (1 - a) / (a + b)) ** 6 * a * (1 - b) / (a + b)
    assert found == pytest.approx((density * b).sum() / density.sum(), abs=0.02)
    assert abs(found - 1 / 3) > 0.04


def test_states_that_the_model_tells_apart_keep_their_order():
    y = CASES["gamma"].simulated([300], seed=0).y
    priors = dist.Gamma(torch.tensor([90.0, 20.0]), 10.0)
    for concentration in (priors, [9, None]):
        fit = ph.fit(ph.HMM(2, emission=ph.Emission(dist.Gamma, concentration=concentration)), y, seed=0)
        assert fit.params["concentration"][0] > 6 > fit.params["concentration"][1]


@pytest.mark.parametrize("kind", [dist.Gamma, dist.StudentT, dist.LogNormal])
def test_default_priors_follow_the_units_and_keep_a_fit_finite(kind):
    y = CASES["gamma"].simulated([200], seed=0).y
    small, large = (ph.fit(ph.HMM(2, emission=ph.Emission(kind)), y * unit, seed=0) for unit in (1e-4, 1e5))
    assert small.log_likelihood - large.log_likelihood == pytest.approx(len(y) * np.log(1e9), abs=0.1)
    assert ph.fit(ph.HMM(2, emission=ph.Emission(kind)), [*y, *[30.0] * 30], seed=0).converged


def test_flat_in_logs_is_the_generalised_inverse_gaussian():
    prior, twin = ph.FlatInLogs(3.0, 20.0), stats.geninvgauss(0, 0.1, scale=3)
    values = np.geomspace(0.01, 500, 7)
    assert_allclose(prior.log_prob(torch.tensor(values)), twin.logpdf(values))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        assert stats.kstest(prior.sample((300,)).numpy(), twin.cdf).pvalue > 0.01


def test_pyro_draws_from_a_structured_model():
    case = CASES["streams"]
    model = case.model.resolve(case.read(case.simulated([50], seed=0)))
    drawn = Predictive(model, num_samples=3)(lengths=4)
    assert drawn["z_obs_3"].shape[-1] == 2 and drawn["size_rate"].shape[0] == 3
    assert "size_rate ~ Gamma" in repr(model) and "size_rate ~ a default prior" in repr(case.model)


def test_the_parts_combine():
    frame = CASES["streams"].simulated([150, 150], seed=0)
    sizes = ph.ZeroInflated(ph.Mixture(ph.Emission(dist.LogNormal, scale=ph.Shared())), ph.Formula("x"))
    emission = ph.Independent(size=sizes, word=ph.Categorical(ph.Formula("lag(word)")))
    model, data = ph.HMM(2, "stationary", emission=emission, durations=ph.Poisson()), ph.Sequences(frame, by="id")
    fit = ph.fit(model, data, restarts=2, seed=0)
    assert fit.params["size_loc"].shape == (2, 2) and fit.params["size_scale"].shape == ()
    assert np.mean(ph.viterbi(model, data, fit).path == (frame.truth == "high")) > 0.7
    assert set(ph.simulate(fit.model, data, seed=0).to_frame().word) == {"no", "yes"}


def gammas(y, family=None):
    return lambda: ph.fit(ph.HMM(2, emission=family or ph.Emission(dist.Gamma)), y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ph.HMM(2, "stationary", np.eye(2)), r"no unique stationary.*\[\[0\], \[1\]\]"),
        (lambda: ph.HMM(3, "stationary", [[None] * 3, [0, 1, 0], [0, 0, 1]]), "no unique stationary"),
        (lambda: ph.smooth(ph.HMM(2, "stationary"), [0, 1], {"A": np.eye(2), "B": np.eye(2)}), "no unique stationary"),
        (lambda: ph.HMM(2, "steady"), '"stationary" or "conditional"'),
        (lambda: ph.HMM(3, "stationary", [[0.7, 0.6, None]] * 3), r"A\[0\]: the fixed entries sum to 1.3"),
        (lambda: ph.HMM(2, A=[[0.9, 0.1], [0.1, 0.9]], durations=ph.Poisson()), "zeros on the diagonal"),
        (lambda: ph.HMM(2, durations=ph.Normal()), "family of counts"),
        (lambda: ph.HMM(2, A=ph.Formula("x"), durations=ph.Poisson()), "a choice of moves"),
        (lambda: ph.HMM(2, emission=ph.Mixture(ph.Normal([0, 1, 2]))), r"loc: expected shape \(2, 2\)"),
        (lambda: ph.HMM(2, emission=ph.MultivariateNormal(covariance=ph.Formula("x"))), "cannot take this Formula"),
        (lambda: ph.Emission(dist.Gamma, shape=2), "but not 'shape'"),
        (lambda: ph.Emission(dist.Gamma, rate=[1, -1]), r"rate\[1\]: expected a finite positive"),
        (lambda: ph.Emission(dist.Binomial), "total_count: expected whole numbers"),
        (lambda: ph.Emission(dist.Uniform), "low: there is no default prior"),
        (lambda: ph.Mixture(ph.Normal(), components=1), "2 or more"),
        (gammas([1.0, 0.0, 2.0]), "step 1: .*ZeroInflated"),
        (gammas([1.0, -2.0, 2.0]), "step 1: expected a value inside the support of Gamma"),
        (gammas([1, 9], ph.Emission(dist.Binomial, total_count=8)), "step 1: .*Binomial"),
        (gammas([1, 1.5], ph.Emission(dist.NegativeBinomial)), "step 1: .*NegativeBinomial"),
        (
            gammas(np.array([[1, 1], [1, -1]]), ph.Independent(a=ph.Normal(), b=ph.Poisson())),
            "column 'b', sequence 0, step 1",
        ),
        (gammas(np.ones((3, 3)), ph.Independent(a=ph.Normal(), b=ph.Poisson())), "expected the columns"),
        (lambda: ph.smooth(CASES["gamma"].model, [1.0]), "does not fix pi, A, concentration, rate"),
        (lambda: ph.smooth(CASES["gamma"].model, [1.0], {"loc": 1}), "but not 'loc'"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_rare_long_stay_beyond_a_gap_is_followed():
    chances = [0.9995, *[0] * 18, 0.0005]
    model = ph.HMM(2, [1, 0], emission=ph.Categorical(np.eye(2)), durations=ph.Categorical([chances] * 2))
    assert ph.log_likelihood(model, [0] * 20 + [1, 0] * 5) == pytest.approx(np.log(0.0005 * 0.9995**9))


@pytest.mark.parametrize("prior", [dist.Gamma(2.0, 1.0), dist.LogNormal(0.0, 1.0)])
def test_an_expanded_prior_is_compiled_and_left_as_it_was(prior):
    y, expanded = np.random.default_rng(0).normal(np.arange(60) // 20 * 3), prior.expand([2]).to_event(1)
    bare, found = (ph.fit(ph.HMM(2, emission=ph.Normal(scale=each)), y, seed=0) for each in (prior, expanded))
    assert found.history[-1] == pytest.approx(bare.history[-1], abs=1e-4)
    with pytest.raises(ValueError, match="within the support"):
        expanded.log_prob(-torch.ones(2))


def test_a_multinomial_remembers_its_trials_and_takes_more(tmp_path):
    counts = np.random.default_rng(0).multinomial(20, [0.2, 0.3, 0.5], 40)
    model = ph.HMM(1, emission=ph.Emission(dist.Multinomial))
    ph.save(fit := ph.fit(model, counts, seed=0), tmp_path / "fit.json")
    posterior = quick_posterior(model, counts, draws=5, chains=1)
    for arguments in (
        (model, fit),
        (model, posterior),
        (fit.model, None),
        (ph.load(tmp_path / "fit.json").model, None),
    ):
        assert ph.simulate(arguments[0], 3, arguments[1], seed=0).observations.sum(1).tolist() == [20] * 3
    expected, stream = stats.multinomial.logpmf([7, 7, 7], 21, fit.params["probs"][0]), ph.Stream(model, fit)
    stream.update([7, 7, 7])
    assert_allclose([ph.log_likelihood(fit.model, [[7, 7, 7]]), stream.log_likelihood], expected)
    with pytest.raises(ValueError, match="total_count: the number of trials"):
        ph.simulate(model, 3, dict(fit.params))
    with pytest.raises(ValueError, match="past total_count=20"):
        ph.fit(ph.HMM(1, emission=ph.Emission(dist.Multinomial, total_count=20)), [[7, 7, 7]])


def test_a_mixtures_values_say_whether_they_are_by_state_or_by_component():
    loc, covariances, row = np.arange(8.0).reshape(2, 2, 2), np.eye(2) * np.array([1.0, 9.0])[:, None, None], [1.0, 2.0]

    def tied(covariance):
        return ph.HMM(2, [0, 1], np.eye(2), ph.Mixture(ph.MultivariateNormal(loc, covariance), 2, np.full((2, 2), 0.5)))

    for given, spreads in ((covariances[:, None], (9, 9)), (covariances[None], (1, 9))):
        expected = np.mean([stats.multivariate_normal.pdf(row, *pair) for pair in zip(loc[1], spreads)])
        assert_allclose(np.exp(ph.log_likelihood(tied(given), [row])), expected)
    with pytest.raises(ValueError, match="by state or by component"):
        tied(covariances)
    with pytest.raises(ValueError, match="by state or by component"):
        ph.HMM(2, emission=ph.Mixture(ph.Normal(dist.Normal(torch.tensor([0.0, 5.0]), 1.0)), 2))
