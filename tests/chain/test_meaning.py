"""Small programs, put together at random, against Pyro's own trace of the same code in float32."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from pyro import poutine
from pyro.infer.reparam import LocScaleReparam, TransformReparam
from scipy.special import logsumexp

import ppl_hmm as ph
from ppl_hmm.inference.density import Density
from tests.support.pyro_reference import forward_in_logs
from tests.support.workflow_cases import posterior_of

PI, A, STEPS = torch.tensor([0.6, 0.4]), torch.tensor([[0.75, 0.25], [0.375, 0.625]]), 12
TENTHS = np.array([0.1, 0.7, 0.3, 0.9, 0.7, 0.1, 0.2, 0.6, 0.3, 0.8, 0.9, 0.7])


def floored_in_place(x):
    scaled = x * torch.tensor(10.0)
    return scaled.floor_() % 2 == 1


def edges_written(x):
    edges = torch.zeros(2)
    edges[0], edges[1] = 0.1, 0.7
    return (x == edges[0]) | (x >= edges[1])


def copied_by_float(x):
    wide = torch.tensor(TENTHS)
    wide.float()[:6] = 0
    return wide > 0.25


def truncated_by_a_write(x):
    digits = torch.zeros(STEPS, dtype=torch.long)
    digits[:] = x * torch.full([STEPS], 10.0)
    return digits == 7


# Each gives a flag for every step, from float32 tenths, and gives others if they are widened first.
FLAGS = {
    "number": lambda x: x == 0.1,
    "at_most": lambda x: x.abs() <= 0.3,
    "reflected": lambda x: torch.ge(x[:, None], 0.7)[:, 0],
    "literal": lambda x: x == torch.tensor(0.7),
    "unpacked": lambda x: sum(x == edge for edge in torch.tensor([0.1, 0.9])) > 0,
    "transposed": lambda x: (x[:, None] == torch.tensor([[0.1], [0.3]]).T).any(1),
    "difference": lambda x: x - torch.tensor(0.3) == 0,
    "isin": lambda x: torch.isin(x, torch.tensor([0.2, 0.7])),
    "buckets": lambda x: torch.bucketize(x, torch.tensor([0.1, 0.3, 0.7])) % 2 == 0,
    "truncated": lambda x: (x * 10).long() == 7,
    "cast": lambda x: (x.clone() * 10).to(torch.int32) == 9,
    "item": lambda x: torch.tensor([int((value * 10).item()) == 7 for value in x]),
    "numpy": lambda x: torch.from_numpy((x * 10).numpy().astype(int) == 7),
    "filled": lambda x: torch.where(x > 0.6, 0.1, x) == 0.1,
    "narrowed": lambda x: torch.tensor(TENTHS).float() == x,
    "from_array": lambda x: torch.as_tensor(TENTHS.astype(np.float32)) == 0.3,
    "grid": lambda x: torch.arange(STEPS) * 0.1 > 0.3,
    "truly_double": lambda x: x <= torch.tensor(TENTHS),
    "doubled": lambda x: x.double() == torch.tensor([0.1]).double(),
    "floored": floored_in_place,
    "edges": edges_written,
    "copied": copied_by_float,
    "digits": truncated_by_a_write,
}

# Each puts `mu` into the second entry of a buffer (2, 1).
WRITES = {
    "row": lambda buffer, mu: buffer[1].__setitem__(0, mu),
    "flat": lambda buffer, mu: buffer.view(-1)[1:].copy_(mu),
    "transposed": lambda buffer, mu: buffer.T[0].__setitem__(torch.tensor([1]), mu[None]),
    "masked": lambda buffer, mu: buffer.squeeze(1).__setitem__(torch.tensor([False, True]), mu),
    "added": lambda buffer, mu: buffer.narrow(0, 1, 1).zero_().add_(mu),
    "scattered": lambda buffer, mu: buffer.float().reshape(2).scatter_(0, torch.tensor([1]), mu[None]),
}
BUFFERS = {
    "made": lambda x: torch.zeros(2, 1),
    "like": lambda x: x.new_zeros(2, 1),
    "float32": lambda x: torch.from_numpy(np.zeros((2, 1), np.float32)),
}


class Tempered:
    def log_prob(self, value):
        return 0.5 * super().log_prob(value) - 0.3


class Looked(dist.Categorical):
    def log_prob(self, value):
        return (0.8 * self.probs.T[value[..., 0]] + 0.1).log()


class Hurdle(dist.LogNormal):
    def log_prob(self, value):
        return torch.where(value == 0, -1.0, super().log_prob(torch.where(value == 0, 1.0, value)))


class Censored(dist.Normal):
    def log_prob(self, value):
        return torch.where(value <= 0.1, self.cdf(value).log(), super().log_prob(value))


def replaced(emission):
    emission.log_prob = lambda value: type(emission).log_prob(emission, value) / 2
    return emission


def tempered(kind):
    return type(f"Tempered{kind.__name__}", (Tempered, kind), {})


def chances(loc):
    return torch.stack([loc, -loc], -1).softmax(-1)


# Each gives an emission and its observations. `own` may make a class into a subclass with a density of its own.
EMISSIONS = {
    "normal": lambda own, loc, x, flag: (own(dist.Normal)(loc, 0.5), x + flag),
    "student": lambda own, loc, x, flag: (own(dist.StudentT)(3.0, loc + flag[:, None], 0.5), x),
    "poisson": lambda own, loc, x, flag: (own(dist.Poisson)(loc.exp()), flag * 2.0),
    "bernoulli": lambda own, loc, x, flag: (own(dist.Bernoulli)(loc.sigmoid()), flag.float()),
    "binomial": lambda own, loc, x, flag: (own(dist.Binomial)(3, loc.sigmoid()), flag.float()),
    "symbols": lambda own, loc, x, flag: (own(dist.Categorical)(chances(loc)), flag.long()),
    "looked_up": lambda own, loc, x, flag: (Looked(chances(loc)), flag.long()),
    "hurdle": lambda own, loc, x, flag: (Hurdle(loc, 1.0), x * flag),
    "censored": lambda own, loc, x, flag: (Censored(loc + flag[:, None], 1.0), x),
    "replaced": lambda own, loc, x, flag: (replaced(dist.Normal(loc, 1.0)), x + flag),
    "on_a_bound": lambda own, loc, x, flag: (dist.Uniform(0.7, 2 + loc.exp()), x.clamp(min=0.7) + flag),
    "one_hot": lambda own, loc, x, flag: (own(dist.OneHotCategorical)(chances(loc)), torch.eye(2)[flag.long()]),
    "columns": lambda own, loc, x, flag: (
        own(dist.Independent)(dist.Normal(loc[:, None].expand(2, 2), 1.0), 1),
        torch.stack([x, flag.float()], 1),
    ),
    "mixture": lambda own, loc, x, flag: (
        own(dist.MixtureSameFamily)(dist.Categorical(chances(loc)), dist.Normal(chances(loc) * 3, 1.0)),
        x + flag,
    ),
}


def masked(own, mu, x, flag):
    with pyro.plate("rows", STEPS), poutine.mask(mask=flag):
        pyro.sample("side", dist.Normal(mu, 2.0), obs=x)


def scaled(own, mu, x, flag):
    with poutine.scale(scale=flag.float() + 0.5):
        pyro.sample("side", own(dist.Laplace)(mu, 2.0), obs=x)


SIDES = {
    "none": lambda own, mu, x, flag: None,
    "float": lambda own, mu, x, flag: pyro.sample("side", Loose(mu, 0.5), obs=1.5),
    "int": lambda own, mu, x, flag: pyro.sample("side", Loose(mu, 0.5), obs=2),
    "list": lambda own, mu, x, flag: pyro.sample("side", Loose(mu, 0.5), obs=[1.5, 2]),
    "array": lambda own, mu, x, flag: pyro.sample("side", Loose(mu, 0.5), obs=TENTHS.astype(np.float32)),
    "factor": lambda own, mu, x, flag: pyro.factor("side", -(mu * flag).square().sum() / 5),
    "subclass": lambda own, mu, x, flag: pyro.sample("side", own(dist.Bernoulli)(mu.sigmoid()), obs=flag.float()),
    "censored": lambda own, mu, x, flag: pyro.sample("side", Censored(mu, 1.0), obs=x),
    "point": lambda own, mu, x, flag: pyro.sample("side", dist.Delta(torch.tensor(0.7)), obs=x[1]),
    "masked": masked,
    "scaled": scaled,
}


class Loose(dist.Normal):
    """So that Pyro's own trace can score what is not a tensor."""

    def log_prob(self, value):
        return super().log_prob(torch.as_tensor(value) * 1.0)


PRIORS = {
    "normal": (lambda own: own(dist.Normal)(0.0, 2.0), None, "mu"),
    "beta": (lambda own: own(dist.Beta)(2.0, 3.0), None, "mu"),
    "gamma": (lambda own: own(dist.Gamma)(2.0, 3.0), None, "mu"),
    "decentred": (lambda own: dist.Normal(0.5, 2.0), LocScaleReparam(0.0), "mu_decentered"),
    "transformed": (lambda own: dist.LogNormal(0.0, 1.0), TransformReparam(), "mu_base"),
}
INGREDIENTS = {"flag": FLAGS, "write": WRITES, "buffer": BUFFERS, "emission": EMISSIONS, "side": SIDES, "prior": PRIORS}


def by_recursion(name, pi, A, emission, obs):
    pyro.factor(name, forward_in_logs(pi, A, emission.log_prob(obs.unsqueeze(1))))


def program_of(parts, own, chain):
    prior, reparam, _ = parts["prior"]

    def program(x):
        mu, flag, buffer = pyro.sample("mu", prior(own)), parts["flag"](x), parts["buffer"](x)
        parts["write"](buffer, mu)
        parts["side"](own, mu, x, flag)
        pyro.deterministic("flagged", flag * mu)
        chain("z", PI, A, *parts["emission"](own, buffer[:, 0], x, flag))

    return program if reparam is None else poutine.reparam(program, {"mu": reparam})


def in_pyro(program, x, latent, value):
    """The log-likelihood, the log prior and the trace."""
    trace = poutine.trace(poutine.condition(program, {latent: torch.tensor(float(value))})).get_trace(x)
    prior = trace.log_prob_sum(lambda name, site: name == latent).item()
    return trace.log_prob_sum().item() - prior, prior, trace.nodes


def dealt(number):
    """Every ingredient comes up, in company that the number settles."""
    rng = np.random.default_rng(number)
    names = {"flag": list(FLAGS)[number % len(FLAGS)]}
    for kind, choices in INGREDIENTS.items():
        turn, place = divmod(number, len(choices))
        names.setdefault(kind, list(choices)[np.random.default_rng([turn, len(kind)]).permutation(len(choices))[place]])
    return pytest.param(names, bool(rng.integers(2)), id="-".join(names.values()))


@pytest.mark.parametrize(("names", "has_subclasses"), [dealt(number) for number in range(3 * len(FLAGS))])
def test_a_program_means_what_it_means_in_pyro(names, has_subclasses):
    parts = {kind: INGREDIENTS[kind][name] for kind, name in names.items()}
    own, latent, x = tempered if has_subclasses else lambda kind: kind, parts["prior"][2], torch.tensor(TENTHS).float()
    ours, theirs = (program_of(parts, own, chain) for chain in (ph.hidden_chain, by_recursion))

    values = [0.25, 0.5, 0.75]
    expected = [in_pyro(theirs, x, latent, value)[0] for value in values]
    assert_allclose(ph.log_likelihood(ours, x, {latent: values[0]}), expected[0], rtol=1e-5)
    posterior = posterior_of(*({latent: value} for value in values))
    assert_allclose(ph.log_likelihood(ours, x, posterior), logsumexp(expected) - np.log(3), rtol=1e-5)

    density = Density(ours, x, "map")
    point = density.locate({latent: 0.625})[0]
    likelihood, prior, nodes = in_pyro(theirs, x, latent, 0.625)
    assert density.compiled is not None
    for evaluate in (density.new_evaluator(), density.evaluate_eagerly):
        assert_allclose(evaluate(point)[0], likelihood + prior, rtol=1e-5)
    for found in (density.values(point), density.values(point[None])):
        for name in ("mu", "flagged"):
            assert_allclose(found[name].squeeze(), nodes[name]["value"], rtol=1e-5)
    assert torch.equal(x, torch.tensor(TENTHS).float())


@pytest.mark.parametrize("name", FLAGS)
def test_a_loop_takes_the_same_decisions(name):
    x, loc = torch.tensor(TENTHS).float(), torch.tensor([0.0, 1.0])

    def looped(x):
        flag, state = FLAGS[name](x), None
        for step in pyro.markov(range(STEPS)):
            state = pyro.sample(f"z_{step}", dist.Categorical(PI if state is None else A[state]))
            pyro.sample(f"y_{step}", dist.Normal(loc[state], 0.5), obs=flag[step] * 1.0)

    expected = forward_in_logs(PI, A, dist.Normal(loc, 0.5).log_prob(FLAGS[name](x)[:, None] * 1.0))
    assert_allclose(ph.log_likelihood(looped, x), expected, rtol=1e-5)
