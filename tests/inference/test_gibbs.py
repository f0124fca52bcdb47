"""Gibbs against posteriors found by other means, within Monte Carlo error. Each test shows that it could fail."""

import arviz as az
import numpy as np
import pyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import gammaln, softmax

import ppl_hmm as ph
from tests.support import brute_force
from tests.support.common import EXAMPLES, PI, A, dirichlet, draws_of, simulated, tensor, unknown

pytestmark = pytest.mark.filterwarnings("ignore::ppl_hmm.ConvergenceWarning")


def sample(model, data, **options):
    return ph.sample_posterior(model, data, **{"draws": 4000, "thin": 3, "seed": 0, "progress": False} | options)


def assert_mean(draws, exact, wrong):
    """`draws` is (chains, draws, ...). `wrong` is the mean under a plausible mistake, which must be told apart."""
    draws = draws.reshape(*draws.shape[:2], -1).astype(float)
    tolerance = 4 * np.array([az.mcse(column, method="mean") for column in np.moveaxis(draws, -1, 0)]).ravel()
    assert (np.abs(draws.mean((0, 1)) - np.ravel(exact)) < tolerance).all(), (draws.mean((0, 1)), exact, tolerance)
    assert (np.abs(draws.mean((0, 1)) - np.ravel(wrong)) > tolerance).any()


def log_beta(concentration):
    return gammaln(concentration).sum() - gammaln(concentration.sum(-1)).sum()


def dirichlet_means(priors, sequences, labels=None):
    """Posterior means of pi, A and B, by the Dirichlet-multinomial weight of every path."""
    seen, logs, means = np.concatenate(sequences), [], []
    starts = np.cumsum([0, *map(len, sequences[:-1])])
    later = np.setdiff1d(np.arange(len(seen)), starts)
    for path in brute_force.every_path(2, len(seen)):
        if all(label in (None, state) for label, state in zip(labels or [], path)):
            pi, A, B = (np.array(prior, float) for prior in priors)
            for counts, places in ((pi, path[starts]), (A, (path[later - 1], path[later])), (B, (path, seen))):
                np.add.at(counts, places, 1)
            logs.append(log_beta(pi) + log_beta(A) + log_beta(B))
            means.append(np.concatenate([(counts / counts.sum(-1, keepdims=True)).ravel() for counts in (pi, A, B)]))
    return softmax(logs) @ means


PRIORS = [1, 1], [[4, 1], [1, 4]], [[4, 2, 1], [1, 2, 4]]
TINY = ph.HMM(2, dirichlet(PRIORS[0]), dirichlet(PRIORS[1]), ph.Categorical(dirichlet(PRIORS[2])))
SEEN = [0, 0, 1, 0, 2, 2, 1, 2, 2, 0]


def all_draws(posterior, names=("pi", "A", "B")):
    draws = [draws_of(posterior, name) for name in names]
    return np.concatenate([each.reshape(*each.shape[:2], -1) for each in draws], -1)


def test_the_exact_posterior():
    exact = [0.618252, 0.756190, 0.817156, 0.608791, 0.254307, 0.136902, 0.161842, 0.248653, 0.589505]
    entries = [0, 2, 5, *range(6, 12)]
    np.testing.assert_allclose(dirichlet_means(PRIORS, [SEEN])[entries], exact, atol=1e-6)
    wrong = dirichlet_means(PRIORS, [SEEN[:5], SEEN[5:]])
    assert_mean(all_draws(sample(TINY, SEEN))[..., entries], exact, wrong[entries])


def test_partial_labels():
    labels = [None, 1, *[None] * 7, 1]
    draws = all_draws(sample(TINY, ph.Sequences(SEEN, labels=labels)))
    assert_mean(draws, dirichlet_means(PRIORS, [SEEN], labels), dirichlet_means(PRIORS, [SEEN]))


def test_a_weight_draws_a_path_for_each_copy():
    draws = all_draws(sample(TINY, ph.Sequences([[0, 1], [2, 2], [1]], weights=[5, 0, 1])))
    assert_mean(draws, dirichlet_means(PRIORS, [[0, 1]] * 5 + [[1]]), dirichlet_means(PRIORS, [[0, 1], [1]]))


def on_a_grid(log_density, *axes):
    """The points of a grid, and the posterior weight of each."""
    points = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))
    return points, softmax(log_density(*points.T))


def likelihood_on_a_grid(pi, scores):
    """For `scores` (steps, K, points), under the fixed A."""
    alpha = np.array(pi)[:, None] * np.exp(scores[0])
    for score in scores[1:]:
        alpha = np.transpose(A) @ alpha * np.exp(score)
    return brute_force.log(alpha.sum(0))


def test_a_weight_of_ten_has_the_spread_of_ten_copies():
    model, seen = ph.HMM(2, None, A, ph.Poisson([1, 4])), [2, 1, 5]

    def moments(weight):
        scores = brute_force.poisson_scores([1, 4], seen)[..., None]
        given_start = np.exp([likelihood_on_a_grid(pi, scores)[0] for pi in np.eye(2)])
        points, weights = on_a_grid(
            lambda u: weight * np.log(given_start @ [np.sin(u) ** 2, np.cos(u) ** 2]),
            (np.arange(400) + 0.5) * np.pi / 800,  # the default prior, Beta(.5, .5), is flat in this angle
        )
        return weights @ np.sin(points) ** [2, 4]

    first = draws_of(sample(model, ph.Sequences([seen], weights=[10])), "pi")[..., :1]
    assert_mean(first ** [1, 2], moments(10), moments(1))


def test_label_swaps_give_each_labelling_its_weight():
    counts, prior = [1, 0, 2, 30, 28, 33, 1], stats.gamma(2, scale=10)
    model = ph.HMM(2, [0.6, 0.4], A, ph.Poisson(dist.Gamma(tensor(2), 0.1)))

    def exact(pi):
        def log_density(*rates):
            scores = stats.poisson.logpmf(np.reshape(counts, (-1, 1, 1)), rates)
            return likelihood_on_a_grid(pi, scores) + prior.logpdf(rates).sum(0)

        points, weights = on_a_grid(log_density, *[np.arange(0.05, 55, 0.1)] * 2)
        return [weights @ (points[:, 0] < points[:, 1]), *weights @ points]

    rate = draws_of(sample(model, counts), "rate")
    assert_mean(np.dstack([rate[..., 0] < rate[..., 1], rate]), exact([0.6, 0.4]), exact([0.5, 0.5]))


@pytest.mark.parametrize("spread", ["scale", "variance"])
def test_normal_with_one_state_fixed(spread):
    values = [0.3, 2.5, np.nan, 3.4, -0.4, 1.9, 2.8]
    variance = {"variance": ph.Partial([1, None], dist.InverseGamma(tensor(3), 2))}
    emission = ph.Normal(
        ph.Partial([0, None], dist.Normal(tensor(2), 1.5)), **variance if spread == "variance" else {"scale": [1, None]}
    )
    model = ph.HMM(2, PI, A, emission).resolve(values)
    prior = model.parameters[spread].prior

    def exact(change):
        def log_density(loc, log_scale):
            steps = np.reshape(values, (-1, 1, 1))
            scores = stats.norm.logpdf(steps, [0 * loc, loc], np.exp([0 * loc, log_scale]))
            if spread == "variance":
                logs = stats.invgamma(3, scale=2).logpdf(np.exp(2 * log_scale)) + 2 * log_scale
            else:
                logs = stats.t(float(prior.df), scale=float(prior.scale)).logpdf(np.exp(log_scale)) + log_scale
            logs = logs - change * log_scale
            return likelihood_on_a_grid(PI, np.nan_to_num(scores)) + stats.norm(2, 1.5).logpdf(loc) + logs

        points, weights = on_a_grid(log_density, np.linspace(-5, 9, 400), np.linspace(-5, 6, 200))
        return [*weights @ points, weights @ points[:, 0] ** 2]

    posterior = sample(model, values)
    loc, scale = draws_of(posterior, "loc")[..., 1], draws_of(posterior, "scale")[..., 1]
    assert (draws_of(posterior, "scale")[..., 0] == 1).all()
    assert_mean(np.dstack([loc, np.log(scale), loc**2]), exact(0), exact(1))


def test_partly_fixed_rows():
    model = ph.HMM(1, [1], [[1]], ph.Categorical(ph.Partial([[0.4, None, None, 0]], dirichlet([9, 3, 2, 9]))))
    draws = draws_of(sample(model, [0, 1, 1, 2]), "B")[:, :, 0]
    assert (draws[..., [0, 3]] == [0.4, 0]).all()
    assert_mean(draws[..., 1:3], [0.6 * 5 / 8, 0.6 * 3 / 8], [0.6 * 4 / 6, 0.6 * 2 / 6])


@pytest.mark.parametrize("gaps", [False, True])
def test_multivariate_against_importance_sampling(gaps):
    rng, scale, size = np.random.default_rng(0), np.array([[6, 3], [3, 9.0]]), 400_000
    rows = np.array([[1.0, 2], [-1, 0.5], [2, 2.5], [0.5, -1]])
    if gaps:
        rows[[2, 3], [0, 1]] = np.nan
    loc_prior = dist.MultivariateNormal(tensor([0, 1]), tensor([[1, -0.3], [-0.3, 1]]))
    model = ph.HMM(1, [1], [[1]], ph.MultivariateNormal(loc_prior, ph.InverseWishart(9, scale)))
    loc = rng.multivariate_normal(loc_prior.loc.numpy(), loc_prior.covariance_matrix.numpy(), size)
    covariance, logs = stats.invwishart(9, scale).rvs(size, rng), []
    for row in rows:
        seen = ~np.isnan(row)
        distance, block = (row - loc)[:, seen], covariance[:, seen][:, :, seen]
        squares = (distance * np.linalg.solve(block, distance[..., None])[..., 0]).sum(1)
        logs.append(-(squares + np.linalg.slogdet(block)[1]) / 2)
    values = np.hstack([loc, covariance.reshape(-1, 4)])
    draws = all_draws(sample(model, rows, draws=1000), ("loc", "covariance"))
    assert_mean(draws, softmax(sum(logs)) @ values, softmax(sum(logs[:3])) @ values)


@pytest.mark.parametrize("truth", EXAMPLES.values(), ids=EXAMPLES)
def test_default_settings_align_labels_and_converge(truth, recwarn):
    posterior = ph.sample_posterior(unknown(truth), simulated(truth, 1000), seed=1, progress=False)
    assert not [warning for warning in recwarn if warning.category is ph.ConvergenceWarning]
    for name, parameter in truth.parameters.items():
        draws = draws_of(posterior, name)
        for column in np.moveaxis(draws.reshape(4, 1000, -1), -1, 0):
            assert az.rhat(column) < 1.01
            assert az.ess(column) > 400
        assert (np.abs(draws.mean((0, 1)) - parameter.values) < 4 * draws.std((0, 1))).all()
