"""A loop is read once. Its steps count as alike only where they are, and then it is the chain that it spells out."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pyro import poutine
from scipy.special import logsumexp
from scipy.stats import norm

import ppl_hmm as ph
from ppl_hmm.engine.bound_program import BoundProgram
from ppl_hmm.engine.programs.declared import changes_by_step
from ppl_hmm.graphs.adapter import WithChain
from ppl_hmm.inference.density import Density
from ppl_hmm.model.parameters import Params
from tests.graphs.markov_programs import tensor

STEPS, LEVELS = 6, torch.tensor(np.random.default_rng(0).normal(0.5, 1, (2, 6)))
VALUES = {"moves": [[[0.8, 0.2], [0.3, 0.7]], [[0.4, 0.6], [0.9, 0.1]]], "loc": [[0.0, 1.0], [0.5, -1.0]]}
DIFFERENCES = ["index", "tensor index", "branch", "number", "covariate", "write", "mask", "skip", "family"]


def differing(how, when, where):
    """At one step, and where the difference allows it in one sequence."""

    def program(levels):
        moves = pyro.sample("moves", dist.Dirichlet(torch.ones(2, 2, 2)).to_event(2))
        loc = pyro.sample("loc", dist.Normal(torch.zeros(2, 2), 1).to_event(2))
        x, scale = 0, torch.ones(())
        with pyro.plate("sequences", 2):
            for t in pyro.markov(range(STEPS)):
                now = how if t == when else ""
                here = (torch.arange(2) == where) & bool(now)
                A = moves[here.long(), x] if how == "tensor index" else moves[int(now == "index")][x]
                x = pyro.sample(f"x_{t}", dist.Categorical(A))
                mean = (loc[1] if now == "branch" else loc[0])[x] + (1e-3 if now == "number" else 0.0)
                mean = mean + here.double() if how == "covariate" else mean
                scale.fill_(2.0 if now == "write" else 1.0)
                if now != "skip":
                    with poutine.mask(mask=~here if how == "mask" else True):
                        family = dist.Laplace if now == "family" else dist.Normal
                        pyro.sample(f"y_{t}", family(mean, scale), obs=levels[:, t])

    return program


def by_hand(how, when, where):
    moves, loc, total = np.array(VALUES["moves"]), np.array(VALUES["loc"]), 0.0
    for sequence, levels in enumerate(LEVELS.numpy()):
        alpha = np.array([0, -np.inf])
        for t, level in enumerate(levels):
            is_one = how in ("tensor index", "covariate", "mask")
            now = how if t == when and (sequence == where or not is_one) else ""
            mean = loc[int(now == "branch")] + {"number": 1e-3, "covariate": 1}.get(now, 0)
            scores = (
                -np.abs(level - mean) - np.log(2) if now == "family" else norm.logpdf(level, mean, 1 + (now == "write"))
            )
            alpha = logsumexp(alpha[:, None] + np.log(moves[int("index" in now)]), 0) + scores * (
                now not in ("mask", "skip")
            )
        total += logsumexp(alpha)
    return total


@settings(max_examples=45, deadline=None, derandomize=True)
@given(st.sampled_from(DIFFERENCES), st.integers(1, STEPS - 1), st.integers(0, 1))
def test_one_difference_is_never_lost(how, when, where):
    # It is read where both matrices and both rows are equal, so that only the trace can tell them apart.
    program = WithChain(differing(how, when, where))
    BoundProgram(program, LEVELS, Params({"moves": np.full((2, 2, 2), 0.5), "loc": np.zeros((2, 2))}), None).chain()
    bound = BoundProgram(program, LEVELS, Params({name: np.array(own) for name, own in VALUES.items()}), None)
    assert bound.first.log_likelihoods().sum() == pytest.approx(by_hand(how, when, where), abs=1e-10)
    assert changes_by_step(bound.declaration()) == (how not in ("mask", "skip"))


def unknowns():
    with poutine.mask(mask=True):
        A = pyro.sample("A", dist.Dirichlet(1.5 + torch.eye(2)).to_event(1))
        return A, pyro.sample("probs", dist.Beta(1.5, 2.0).expand([2, 3]).to_event(2))


def chorale(data):
    (A, probs), (songs, lengths), x = unknowns(), data, 0
    tones = pyro.plate("tones", 3, dim=-1)
    with pyro.plate("songs", len(songs), dim=-2) as batch:
        for t in pyro.markov(range(lengths.max())):
            with poutine.mask(mask=(t < lengths[batch]).unsqueeze(-1)):
                x = pyro.sample(f"x_{t}", dist.Categorical(A[x]))
                with tones:
                    pyro.sample(f"y_{t}", dist.Bernoulli(probs[x.squeeze(-1)]), obs=songs[batch, t])


def in_one_site(data):
    (A, probs), (songs, lengths) = unknowns(), data
    emission = dist.Bernoulli(probs).to_event(1).mask((torch.arange(songs.shape[1]) < lengths[:, None])[..., None])
    with pyro.plate("songs", len(songs)):
        pyro.sample("y", dist.DiscreteHMM(torch.tensor([0, -torch.inf]), A.log(), emission), obs=songs)


TRUTH = {"A": np.array([[0.8, 0.2], [0.3, 0.7]]), "probs": np.array([[0.1, 0.2, 0.9], [0.9, 0.7, 0.2]])}
SONGS = torch.zeros(8, 9, 3), torch.tensor([9, 4, 7, 9, 1, 8, 9, 5])
SONGS[0][torch.arange(9) < SONGS[1][:, None]] = torch.tensor(
    np.random.default_rng(0).random((52, 3)) < TRUTH["probs"][np.arange(52) // 3 % 2]
).float()


def test_a_uniform_loop_gets_em_and_its_mode_is_the_programs():
    fit = ph.fit(chorale, SONGS, seed=0, tol=1e-12)
    assert "compiled" not in vars(fit._problem.density)
    by_gradients = ph.fit(in_one_site, SONGS, init=fit, tol=1e-10)
    assert fit.log_likelihood == pytest.approx(ph.log_likelihood(chorale, SONGS, fit))
    for name in TRUTH:
        assert_allclose(fit.params[name], by_gradients.params[name], atol=1e-4)
    assert ph.sample_posterior(chorale, SONGS, method="gibbs", init=fit, seed=0).posterior["A"].shape[2:] == (2, 2)


def test_discrete_hmm_moves_once_before_its_first_observation():
    trace = poutine.trace(poutine.condition(in_one_site, {k: torch.tensor(v).float() for k, v in TRUTH.items()}))
    site = trace.get_trace(SONGS).nodes["y"]
    each = ph.log_likelihood(in_one_site, SONGS, TRUTH, by="sequence")
    assert_allclose(each, site["fn"].log_prob(site["value"]), rtol=1e-5)
    assert ph.viterbi(in_one_site, SONGS, TRUTH).path.tolist() == ph.viterbi(chorale, SONGS, TRUTH).path.tolist()


@pytest.mark.parametrize("batch", [(), (3,)])
def test_discrete_hmm_with_a_matrix_for_each_step(batch):
    generator = torch.Generator().manual_seed(0)
    first, moves, loc, y = (
        torch.randn(shape, generator=generator).double() for shape in [2, (3, 2, 2), (3, 2), (*batch, 3)]
    )
    hmm = dist.DiscreteHMM(first, moves, dist.Normal(loc, 1.0))
    assert ph.log_likelihood(lambda y: pyro.sample("y", hmm, obs=y), y) == pytest.approx(hmm.log_prob(y).sum().item())


def test_many_flags_are_scored_by_products_with_their_zeros_and_gaps():
    rng = np.random.default_rng(0)
    probs, flags = rng.random((3, 60)), (rng.random((3000, 60)) < 0.5).astype(float)
    probs[0, :2], flags[::7, 5], flags[9] = [0, 1], np.nan, np.nan
    A = tensor([[0.6, 0.3, 0.1], [0.2, 0.5, 0.3], [0.25, 0.05, 0.7]])
    chain = BoundProgram(
        lambda y: ph.hidden_chain("z", A[0], A, dist.Bernoulli(tensor(probs)).to_event(1), obs=y),
        tensor(flags),
        Params(),
        None,
    )
    with np.errstate(divide="ignore"):
        exact = np.log(np.where(flags[:, None] == 1, probs, np.where(flags[:, None] == 0, 1 - probs, 1))).sum(-1)
    assert chain.declaration().is_too_large_to_trace
    assert_allclose(chain.declaration().log_probs()[0], exact)


CAUGHT = torch.tensor([[1, 1, 0, 1], [0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 1], [0, 1, 1, 0], [0, 0, 0, 1.0]])


def recaptures(caught):
    """With a mask that is changed in place."""
    survival, recapture = (pyro.sample(name, dist.Uniform(0.0, 1.0)) for name in ("survival", "recapture"))
    alive, is_marked = torch.ones(len(caught)), torch.zeros(len(caught)).bool()
    with pyro.plate("birds", len(caught)):
        for t in pyro.markov(range(caught.shape[1])):
            with poutine.mask(mask=is_marked):
                alive = pyro.sample(f"alive_{t}", dist.Bernoulli(torch.where(is_marked, survival * alive, 1.0)))
                pyro.sample(f"caught_{t}", dist.Bernoulli(recapture * alive), obs=caught[:, t])
            is_marked |= caught[:, t].bool()


def test_a_mask_counts_as_it_was_at_its_step():
    s, p = 0.7, 0.4
    gone = [1.0]  # the chance of not being seen again, with so many occasions left
    for _ in range(3):
        gone.append(1 - s + s * (1 - p) * gone[-1])
    exact = np.log(s**3 * p**2 * (1 - p) * gone[2] * gone[3] * (s * p) ** 2 * gone[1])
    assert ph.log_likelihood(recaptures, CAUGHT, {"survival": s, "recapture": p}) == pytest.approx(exact)
    assert ph.fit(recaptures, CAUGHT, seed=0).log_likelihood > exact


def test_a_point_mass_in_float32_data():
    def program(sizes):
        x = 0
        for t in pyro.markov(range(len(sizes))):
            x = pyro.sample(f"x_{t}", dist.Categorical(torch.tensor([[0.8, 0.2], [0.3, 0.7]])[x]))
            parts = dist.Gamma(2.0, torch.tensor([1.0, 3.0])[x]), dist.Delta(torch.tensor(1e-6))
            with pyro.plate(f"both_{t}", 2):
                pyro.sample(f"y_{t}", dist.MaskedMixture(sizes[t] == 1e-6, *parts), obs=sizes[t])

    model = ph.HMM(2, [0.8, 0.2], [[0.8, 0.2], [0.3, 0.7]], ph.Gamma([2, 2 / 3], np.sqrt(2) / [1, 3]))
    expected = ph.log_likelihood(model, [0.5, np.nan, 2.0])
    assert ph.log_likelihood(program, torch.tensor([[0.5, 1e-6], [1e-6, 1e-6], [1e-6, 2.0]])) == pytest.approx(expected)


def through_views(p, x, t, memory):
    A = torch.zeros(2, 2)
    row = A[1]
    A[0][0], A[:, 1] = p, 0.5
    row[0] += p**2
    return A.T.T[x]


def by_recurrence(p, x, t, memory):
    memory.append(p * memory[-1] + 0.1 * LEVELS[0, t].abs() if memory else p)
    return torch.stack([memory[-1] + x, torch.ones(())], -1)


def in_own_code(p, x, t, memory):
    with torch._C.DisableTorchFunction():  # as in TorchScript, or an extension
        p = p * p
    return torch.stack([p + x, torch.ones(())], -1)


@pytest.mark.filterwarnings("ignore::ppl_hmm.SlowProgramWarning")
@pytest.mark.parametrize("weights", [through_views, by_recurrence, in_own_code])
def test_a_reading_holds_at_other_values(weights):
    def program(levels):
        p, x, memory = pyro.sample("p", dist.Uniform(0.0, 1.0)), torch.tensor(0), []
        for t in pyro.markov(range(len(levels))):
            x = pyro.sample(f"x_{t}", dist.Categorical(weights(p, x, t, memory)))
            pyro.sample(f"y_{t}", dist.Normal(x.double(), 0.5), obs=levels[t])

    def exact(p):
        return ph.FactorGraph.from_program(program, LEVELS[0], {"p": p}).sum_product().log_evidence

    value, slope = Density(WithChain(program), LEVELS[0], "mle").new_evaluator()(np.log([0.25]))
    assert value == pytest.approx(exact(0.2))
    assert slope[0] == pytest.approx((exact(0.2 + 1e-7) - exact(0.2)) / 1e-7 * 0.16, rel=1e-4)


def up_to_a_change(p):
    shifts = torch.zeros(4)
    shifts[: (4 * p[0]).long()] = 1
    return shifts.sum()


def share_in_own_code(p):
    with torch._C.DisableTorchFunction():
        return p[0] / p.sum()


def difference_through_data(p):
    (shift := torch.zeros(1)).data[0] = p[0] - p[1]
    return shift[0]


@pytest.mark.parametrize(
    ("shift_of", "shift"),
    [
        (up_to_a_change, 3),
        (share_in_own_code, 0.8),
        (difference_through_data, 0.6),
        (lambda p: len(torch.where(p > 0.5)[0]), 1),
        (lambda p: len(torch.full(((4 * p[0]).long(),), 1.0)), 3),
        (lambda p: len(torch.ones(2).repeat_interleave((4 * p).long())), 3),
    ],
)
def test_an_unknown_that_acts_outside_the_trace_is_not_held_at_its_first_value(shift_of, shift):
    A = np.array(VALUES["moves"][0])

    @WithChain
    def program(levels):
        moved, x = shift_of(pyro.sample("p", dist.Uniform(torch.zeros(2), 1.0).to_event(1))), 0
        for t in pyro.markov(range(len(levels))):
            x = pyro.sample(f"x_{t}", dist.Categorical(tensor(A)[x]))
            pyro.sample(f"y_{t}", dist.Normal(x.double() + moved, 1.0), obs=levels[t])

    levels = LEVELS[0]
    BoundProgram(program, levels, Params({"p": np.array([0.3, 0.3])}), None).chain()
    bound = BoundProgram(program, levels, Params({"p": np.array([0.8, 0.2])}), None)
    expected = ph.log_likelihood(ph.HMM(2, A[0], A, ph.Normal([shift, shift + 1], [1, 1])), levels.numpy())
    assert bound.first.log_likelihoods().sum() == pytest.approx(expected)
