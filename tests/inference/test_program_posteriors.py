import json
from functools import partial

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import ppl_hmm as ph
from models.covariate_moves import covariate_moves
from models.dirichlet import dirichlet
from models.hierarchy import hierarchy
from models.ordered_means import ordered_means
from models.sticky import sticky
from ppl_hmm.inference.approximations import divergence, pareto_k
from ppl_hmm.inference.density import Density
from ppl_hmm.inference.relabel_program import relabelled
from tests.support.pyro_reference import (
    ALPHAS,
    PI,
    SEEN,
    A,
    errors_in_mcse,
    exact_means,
    small_program,
    tensor,
    two_levels,
)

pytestmark = pytest.mark.filterwarnings("error::ppl_hmm.SlowProgramWarning", "ignore::ppl_hmm.ConvergenceWarning")
quick = partial(ph.sample_posterior, draws=100, warmup=100, chains=2, seed=0, progress=False)


@pytest.mark.parametrize("method", ["gibbs", "nuts"])
def test_samplers_find_the_exact_posterior(method):
    posterior = ph.sample_posterior(small_program, SEEN, method=method, draws=2000, seed=0).posterior
    names, means = ["start", "moves", "emits"], exact_means(ALPHAS)
    assert means[[0, 2, 5]] == pytest.approx([0.618252, 0.756190, 0.817156], abs=1e-6)
    assert errors_in_mcse(posterior, names, means).max() < 4
    assert errors_in_mcse(posterior, names, exact_means(ALPHAS | {"A": [[3.0, 1.0], [1.0, 4.0]]})).max() > 4


def test_nuts_matches_posteriordb(published):
    y = json.loads((published / "hmm_example/data.json").read_text())["y"]
    reference = pd.read_csv(published / "hmm_example/reference.csv", index_col="name")
    reference = reference.loc[["theta1[1]", "theta1[2]", "theta2[1]", "theta2[2]", "mu[1]", "mu[2]"]]
    posterior = ph.sample_posterior(ordered_means, y, seed=0).posterior
    assert errors_in_mcse(posterior, ["A", "mu"], reference["mean"].to_numpy()).max() < 5  # the reference has its own
    spreads = np.concatenate([posterior[name].std(("chain", "draw")).values.ravel() for name in ("A", "mu")])
    np.testing.assert_allclose(spreads, reference["sd"], rtol=0.07)


def test_fractional_weights_go_to_nuts_and_count():
    model = ph.HMM(["a", "b"], [1, 0], dist.Dirichlet(torch.ones(2)), ph.Categorical(np.eye(2), symbols="xy"))
    data = ph.Sequences([list("xxxy"), list("xyyx")], weights=[2.5, 0.5])
    found = ph.sample_posterior(model, data, seed=0)
    assert found.posterior.attrs["method"] == "nuts" and list(found.posterior.data_vars) == ["A"]
    assert found.posterior["to_state"].values.tolist() == ["a", "b"]
    assert errors_in_mcse(found.posterior, ["A"], [0.6, 0.4, 0.5, 0.5]).max() < 4
    assert errors_in_mcse(found.posterior, ["A"], [0.5, 0.5, 0.5, 0.5]).max() > 4
    with pytest.raises(ValueError, match=r"whole numbers.*nuts"):
        ph.sample_posterior(model, data, method="gibbs")


@pytest.mark.parametrize(
    ("family", "shape"), [(ph.Normal(variance=dist.InverseGamma(2.0, 2.0)), (80,)), (ph.MultivariateNormal(), (80, 2))]
)
def test_nuts_and_gibbs_agree_on_an_hmm(family, shape):
    y = (two_levels(80, gap=6) + np.random.default_rng(0).normal(size=shape).T).T
    nuts, gibbs = (
        ph.sample_posterior(ph.HMM(2, emission=family), y, method=method, draws=draws, seed=0).posterior
        for method, draws in (("nuts", 500), ("gibbs", 4000))
    )
    assert {name: v.dims for name, v in nuts.items()} == {name: v.dims for name, v in gibbs.items()}
    means = np.concatenate([draws.mean(("chain", "draw")).values.ravel() for draws in gibbs.values()])
    assert errors_in_mcse(nuts, list(gibbs), means).max() < 4.5


def variant(change):
    def program(data):
        alpha = torch.ones(2) * (pyro.sample("alpha", dist.Gamma(9.0, 3.0)) if change == "hyperprior" else 1.0)
        with pyro.plate("rows", 2), pyro.poutine.scale(scale=2.0 if change == "scale" else 1.0):
            moves = pyro.sample("moves", dist.Dirichlet(alpha))
        emits = pyro.sample("emits", dist.Dirichlet(torch.ones(2, 3)).to_event(1))
        pyro.deterministic("stay", moves.diagonal())
        if change == "factor":
            pyro.factor("sticky", moves[0, 0])
        if change == "spare":
            pyro.sample("spare", dist.Normal(0.0, 1.0))
        moves = {"flipped": moves.flip(0), "mixed": moves * (1 - 1e-13) + 5e-14}.get(change, moves)
        emission = {
            "logits": lambda: dist.Categorical(logits=emits.log()),
            "softmax": lambda: dist.Categorical(logits=emits),
        }.get(change, lambda: dist.Categorical(emits))()
        ph.hidden_chain("z", moves[0] if change == "tied" else PI, moves, emission, obs=data)

    return program


@pytest.mark.parametrize("change", ["", "logits", "tied"])
def test_a_plain_program_gets_gibbs_under_its_own_names(change):
    posterior = quick(variant(change), SEEN).posterior
    assert posterior.attrs["method"] == "gibbs" and list(posterior.data_vars) == ["moves", "emits", "stay"]
    np.testing.assert_allclose(posterior["stay"], posterior["moves"].values.diagonal(0, -2, -1))


@pytest.mark.parametrize("change", ["hyperprior", "scale", "factor", "spare", "flipped", "mixed", "softmax"])
def test_anything_more_is_not_taken_for_plain(change):
    with pytest.raises(ValueError, match=r"Gibbs need.*nuts"):
        quick(variant(change), SEEN, method="gibbs")


def test_other_conjugate_families_are_recognised():
    def program(y, prior):
        with pyro.plate("state", 2):
            mu, v = pyro.sample("mu", prior), pyro.sample("v", dist.InverseGamma(2.0, 1.0))
        ph.hidden_chain("z", PI, A, dist.Normal(mu, v.sqrt()), obs=y)

    y = two_levels(low=5, gap=8)
    for prior, method in ((dist.Normal(0.0, 9.0), "gibbs"), (dist.Gamma(1.0, 0.1), "nuts")):
        posterior = quick(partial(program, prior=prior), y).posterior
        assert posterior.attrs["method"] == method
        assert posterior["v"].mean(("chain", "draw")).values == pytest.approx([y[y < 9].var(), y[y > 9].var()], rel=0.3)


@pytest.mark.parametrize("family", ["Poisson", "MultivariateNormal"])
def test_a_recognised_program_keeps_its_gaps_labels_and_weights(family):
    counts = np.round(two_levels(40, low=3) ** 2)
    values = np.stack([counts, np.roll(counts, 3)], 1) if family != "Poisson" else counts
    values[5] = np.nan
    data = ph.Sequences([values[:30], values[30:]], labels=[[1] * 3 + [None] * 27, None], weights=[1, 3])
    priors = {"rate": dist.Gamma(tensor(2), 0.5).expand([2]).to_event(1)}
    if family != "Poisson":
        loc = dist.Normal(torch.zeros(2, 2), 50.0).to_event(2)
        priors = {"loc": loc, "covariance": ph.InverseWishart(4.0, torch.eye(2)).expand([2]).to_event(1)}

    def program(data):
        emission = getattr(dist, family)(*[pyro.sample(name, prior) for name, prior in priors.items()])
        ph.hidden_chain("z", PI, A, emission, obs=data)

    found, expected = (quick(m, data).posterior for m in (program, ph.HMM(2, PI, A, getattr(ph, family)(**priors))))
    assert found.attrs["method"] == "gibbs"
    for name in priors:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-6)


def test_a_cholesky_factor_is_relabelled_whole():
    def program(y):
        with pyro.plate("k", 2):
            lower = pyro.sample("lower", dist.LKJCholesky(2, 2.0))
            loc = pyro.sample("loc", dist.Normal(0.0, 9.0).expand([2]).to_event(1))
        ph.hidden_chain("z", [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], dist.MultivariateNormal(loc, scale_tril=lower), y)

    y = np.stack([two_levels(60), np.sin(np.arange(60))], 1)
    for seed in range(4):
        assert ph.fit(program, y, restarts=3, seed=seed).params["loc"][:, 0] == pytest.approx([0, 4], abs=0.5)


Y = two_levels(200, low=3)
GALLERY = [
    (dirichlet, np.clip(Y - 2.5, 0, 5).astype(int)),
    (sticky, np.round(Y**2)),
    (ordered_means, Y),
    (covariate_moves, (tensor(np.sin(np.arange(200))), tensor(Y))),
    (hierarchy, [Y[:50], Y[50:120], Y[120:]]),
]


@pytest.mark.parametrize(("program", "data"), GALLERY, ids=[program.__name__ for program, _ in GALLERY])
def test_the_gallery_is_compiled_and_its_posteriors_serve_as_params(program, data):
    found = quick(program, data, method="nuts")
    assert found.posterior.attrs["compiled"] == 1
    assert {"diverging", "energy", "tree_depth", "lp"} <= set(found.sample_stats.data_vars)
    assert found.observed_data["z_obs"].shape == (200,)
    probs = ph.smooth(program, data, found.posterior.isel(draw=slice(5))).probs
    assert np.abs(np.corrcoef(probs.T, Y > 5)[-1, :-1]).max() > 0.8


def test_results_are_named_seeded_and_leave_no_trace():
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), torch.get_default_dtype()
    first, again, other = (quick(*GALLERY[-1], seed=seed).posterior for seed in (1, 1, 2))
    assert first.equals(again) and not first.equals(other)
    assert first["loc"].dims[2:] == ("subject", "state") and first["A"].dims[2:] == ("state", "to_state")
    priors = json.loads(first.attrs["priors"])
    assert priors["loc"] == {"distribution": "Normal"} and priors["mean"]["scale"] == 10
    assert torch.equal(before[0], torch.get_rng_state()) and (before[1] == np.random.get_state()[1]).all()
    assert torch.get_default_dtype() == before[2] and torch.distributions.Distribution._validate_args


@pytest.mark.parametrize(("means", "is_symmetric"), [([0.0, 0.0, 0.0], True), ([0.0, 0.01, 0.02], False)])
def test_labels_are_aligned_only_under_a_true_symmetry(means, is_symmetric):
    def program(y):
        logits = pyro.sample("logits", dist.Normal(0.0, 1.0).expand([3, 3]).to_event(2))
        pi = pyro.sample("pi", dist.Dirichlet(torch.ones(3)))
        level = pyro.sample("level", dist.Normal(tensor(means), 10.0).to_event(1))
        pyro.sample("unrelated", dist.Normal(tensor([1, 2, 3]), 1.0).to_event(1))
        ph.hidden_chain("z", pi, logits.softmax(-1), dist.Normal(pyro.deterministic("loc", 2 * level), 1.0), obs=y)

    density, rng = Density(program, Y, "draw"), np.random.default_rng(0)
    truth = {"logits": np.arange(9.0).reshape(3, 3), "pi": np.array([0.2, 0.5, 0.3]), "level": np.array([1.0, 2, 4])}
    points = []
    for order in (rng.permutation(3) for _ in range(12)):
        values = {name: value[order] for name, value in truth.items()} | {"logits": truth["logits"][order][:, order]}
        points.append(density.locate(values)[0] + rng.normal(0, 1e-3, density.dimension))
    moved = relabelled(density, np.array(points), 0, "sorted").values
    if not is_symmetric:
        np.testing.assert_equal(moved, density.values(np.array(points)))
    for name, value in (truth | {"loc": [2, 4, 8]}).items() if is_symmetric else ():
        assert np.abs(moved[name] - value).max() < 0.02


def test_divergences_are_reported():
    def funnel(y):
        width = pyro.sample("width", dist.LogNormal(0.0, 3.0))
        pyro.sample("neck", dist.Normal(0.0, width).expand([5]).to_event(1))
        ordered_means(y)

    with pytest.warns(ph.ConvergenceWarning, match="diverged"):
        found = quick(funnel, Y[:20], draws=300, target_accept=0.5)
    assert found.posterior.attrs["divergences"] == found.sample_stats["diverging"].sum() > 0


def test_eager_nuts_gives_the_draws_of_compiled_nuts():
    def program(y, branches):
        loc = pyro.sample("loc", dist.Cauchy(7.0, 1.0))
        means = torch.stack([tensor(3), loc if not branches or loc < 1e9 else -loc])
        ph.hidden_chain("z", PI, A, dist.Normal(means, 1.0), obs=y)

    with pytest.warns(ph.SlowProgramWarning):
        slow = quick(partial(program, branches=True), Y, warmup=50).posterior
    fast = quick(partial(program, branches=False), Y, draws=2000).posterior
    assert slow.attrs["compiled"] == 0 and errors_in_mcse(slow, ["loc"], float(fast["loc"].mean())) < 4


def unknown_rate(counts):
    rate = pyro.sample("rate", dist.Gamma(1.0, 1.0))
    ph.hidden_chain("z", PI, A, dist.Poisson(rate.expand(2)), obs=counts)


@pytest.mark.parametrize(("method", "centre"), [("laplace", np.log(4 / 5)), ("svi", np.log(4 / 5) - 1 / 8)])
def test_approximations_are_the_gaussians_that_theory_gives(method, centre):
    # The posterior is Gamma(4, 5). In logs both have variance 1/4, and the best ELBO lies 1/8 below the mode.
    posterior = ph.sample_posterior(unknown_rate, [1, 0, 2, 0], method=method, seed=0).posterior
    logs = np.log(posterior["rate"].values)
    assert (logs.mean(), logs.std()) == pytest.approx((centre, 0.5), abs=0.035)
    assert np.isfinite(posterior.attrs["pareto_k"]) and posterior.attrs["method"] == method


def test_a_poor_approximation_says_so():
    with pytest.warns(ph.ConvergenceWarning, match="Pareto k"):
        ph.sample_posterior(
            lambda y: (pyro.sample("tails", dist.Cauchy(torch.zeros(5), 1).to_event(1)), unknown_rate(y)),
            [1],
            method="laplace",
            seed=0,
        )


class Descending(dist.TransformedDistribution):
    arg_constraints = dist.Normal.arg_constraints

    def __init__(self, loc, scale):
        self.loc, self.scale = loc, scale
        steps = [dist.transforms.OrderedTransform(), dist.transforms.AffineTransform(0.0, -1.0)]
        super().__init__(dist.Normal(loc, scale).to_event(1), steps)

    def expand(self, batch_shape, _instance=None):
        return self


def test_states_that_a_joint_prior_orders_are_not_swapped():
    prior = Descending(tensor([0, 0]), tensor([3, 3]))
    fit = ph.fit(ph.HMM(2, emission=ph.Normal(prior, ph.Shared())), [2.1, 1.8, 2.2, 1.9, -2, -2.2, -1.9, -1.8], seed=0)
    assert fit.params["loc"] == pytest.approx([2, -2], abs=0.1)


def one_unknown(log_density):
    def program(y):
        x = pyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), ()))
        pyro.factor("shape", log_density(x))
        ph.hidden_chain("z", [1.0], [[1.0]], dist.Normal(torch.zeros(1), 1.0), obs=y)

    return program


@pytest.mark.parametrize(
    ("method", "log_density", "words"),
    [
        ("laplace", lambda x: -(x**4) - x**2 / 200, "KL divergence"),  # 17 times too wide, so the weights are bounded
        ("svi", lambda x: torch.where(x > -0.2, -(x**2) / 2, -torch.inf), "impossible"),
        ("laplace", lambda x: torch.logaddexp(-50 * (x - 0.5) ** 2, -1 - 50 * (x + 0.5) ** 2), "2 modes"),
    ],
)
def test_an_approximation_says_what_pareto_k_cannot_see(method, log_density, words):
    with pytest.warns(ph.ConvergenceWarning, match=words):
        ph.sample_posterior(one_unknown(log_density), [0.0], method=method, chains=1, seed=0)


def test_a_lone_chain_of_nuts_visits_a_second_mode():
    model, counts = ph.HMM(2, [0.8, 0.2], emission=ph.Poisson()), [1, 0, 2, 1, 1] * 4 + [20, 22, 18, 20] * 5
    rates = ph.sample_posterior(model, counts, method="nuts", chains=1, draws=1500, seed=0).posterior["rate"]
    assert float((rates[..., 0] < 10).mean()) == pytest.approx(0.8, abs=0.04)


def test_an_exact_approximation_is_trusted():
    found = ph.sample_posterior(one_unknown(lambda x: -(x**2) / 2), [0.0], method="laplace", seed=0).posterior.attrs
    assert "warning" not in found and found["kl"] == pytest.approx(0, abs=1e-6)


def test_the_divergence_is_that_between_two_gaussians():
    points = stats.norm(0, 2).ppf((np.arange(10**5) + 0.5) / 10**5)
    assert divergence(7 - points**2 / 2 + points**2 / 8) == pytest.approx(1.5 - np.log(2), abs=1e-3)


@pytest.mark.parametrize("shape", [0.2, 0.9])
def test_pareto_k_recovers_a_known_tail(shape):
    weights = stats.genpareto(shape).ppf((np.arange(10**5) + 0.5) / 10**5)
    assert pareto_k(np.log(weights)) == pytest.approx(shape, abs=0.03)
