"""Programs with a `pyro.markov` loop and no `hidden_chain`, through the chain verbs."""

import itertools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from pyro import poutine
from pyro.infer import TraceEnum_ELBO, config_enumerate
from scipy.special import logsumexp, softmax

import ppl_hmm as ph
from ppl_hmm.graphs.adapter import WithChain
from tests.graphs import markov_programs as programs
from tests.graphs.markov_programs import PI, ROLLS, SONGS, A, B, tensor
from tests.graphs.test_refused_programs import site_at_one_pair_of_states

CHAINS = [
    (programs.plain, ROLLS),
    (programs.from_zero, ROLLS),
    (programs.loop_over_sequences, SONGS),
    (programs.plate_over_sequences, SONGS),
    (programs.autoregressive, SONGS),
    (programs.several_sites_a_step, ROLLS),
]


def by_pyro(program, data):
    return -TraceEnum_ELBO(max_plate_nesting=2).loss(config_enumerate(program), lambda _: None, data)


@pytest.mark.parametrize(("program", "data"), CHAINS)
def test_the_likelihood_is_that_of_pyros_enumeration(program, data):
    assert ph.log_likelihood(program, data) == pytest.approx(by_pyro(program, data), abs=1e-6)


@pytest.mark.parametrize(("program", "data"), [*CHAINS, (programs.states_first, ROLLS)])
def test_smoothing_and_decoding_agree_with_the_factor_graph(program, data):
    graph, smoothed, best = (
        ph.FactorGraph.from_program(program, data),
        ph.smooth(program, data),
        ph.viterbi(program, data),
    )
    marginals, top = graph.sum_product().marginals, graph.max_product()
    sites = list(smoothed.to_frame().index)
    assert sorted(sites) == sorted(graph.variables)
    assert_allclose(smoothed.probs, [marginals[site] for site in sites], atol=1e-12)
    assert best.path.tolist() == [top.assignment[site] for site in sites]
    assert best.log_prob == pytest.approx(top.log_prob)


def test_against_pyros_density_of_every_path():
    paths = np.array(list(itertools.product(range(3), repeat=len(ROLLS))))

    def density(path):
        fixed = poutine.condition(programs.plain, {f"state {t}": torch.tensor(state) for t, state in enumerate(path)})
        return poutine.trace(fixed).get_trace(ROLLS).log_prob_sum().item()

    logs = np.array([density(path) for path in paths])
    assert ph.log_likelihood(programs.states_first, ROLLS) == pytest.approx(logsumexp(logs))
    assert_allclose(ph.smooth(programs.plain, ROLLS).probs, np.tensordot(softmax(logs), np.eye(3)[paths], 1))
    assert_allclose([path.log_prob for path in ph.best_paths(programs.plain, ROLLS, k=9)], np.sort(logs)[:-10:-1])


def test_every_verb_gives_what_the_same_hmm_does():
    model = ph.HMM(3, PI, A, ph.Categorical(B))
    assert_allclose(ph.filter(programs.plain, ROLLS).probs, ph.filter(model, ROLLS).probs)
    for verb in (ph.forward, ph.backward):
        assert_allclose(verb(programs.plain, ROLLS), verb(model, ROLLS))
    assert ph.log_joint(programs.plain, ROLLS, [0, 1, 1, 2]) == pytest.approx(ph.log_joint(model, ROLLS, [0, 1, 1, 2]))
    assert ph.chance_of(programs.plain, [1, 2], after=ROLLS) == pytest.approx(ph.chance_of(model, [1, 2], after=ROLLS))
    paths = ph.sample_paths(programs.plain, ROLLS, draws=4000, seed=0)
    assert_allclose(np.eye(3)[paths].mean(0), ph.smooth(model, ROLLS).probs, atol=0.03)


def test_a_plate_and_a_loop_give_the_same_ragged_sequences():
    plated, looped = (ph.smooth(p, SONGS) for p in (programs.plate_over_sequences, programs.loop_over_sequences))
    assert plated.lengths.tolist() == looped.lengths.tolist() == [3, 2, 1]
    assert_allclose(plated[1].probs, looped[1].probs)
    alone = (SONGS[0][1:2], SONGS[1][1:2])
    each = ph.log_likelihood(programs.plate_over_sequences, SONGS, by="sequence")
    assert_allclose(ph.log_likelihood(programs.plate_over_sequences, alone, by="sequence"), each[1:2])


@pytest.mark.parametrize(
    ("levels", "exact"),
    [([0, 100, 100], -1254.143110), ([0, 100, 100, 0, 0], -5007.367), ([0, 0, 100, 100], -1254.657)],
)
def test_zeros_and_strong_evidence_stay_exact_where_pyro_is_not(levels, exact):
    assert ph.log_likelihood(programs.left_to_right, tensor(levels)) == pytest.approx(exact, abs=1e-3)
    assert by_pyro(programs.left_to_right, tensor(levels)) > exact + 1000
    assert np.diff(ph.viterbi(programs.left_to_right, tensor(levels)).path).max() <= 1


def test_impossible_data_name_the_site():
    params = {"pi": [1, 0], "A": np.eye(2), "B": [[0.5, 0.5, 0], [0, 0, 1]]}
    assert ph.log_likelihood(programs.with_priors, ROLLS, params) == -np.inf
    with pytest.raises(ValueError, match=r"step 1 .*'x_1'.*emits 2"):
        ph.viterbi(programs.with_priors, ROLLS, params)


def test_unknowns_come_from_params():
    params = {"pi": [0.8, 0.2], "A": [[0.7, 0.3], [0.4, 0.6]], "B": [[0.5, 0.4, 0.1], [0.1, 0.3, 0.6]]}
    assert ph.log_likelihood(programs.with_priors, ROLLS[:3], params) == pytest.approx(-3.281177)
    with pytest.raises(ValueError, match="site 'pi' has no value"):
        ph.smooth(programs.with_priors, ROLLS)
    counts = tensor([1, 9, 12])
    for rate, params in (([2, 10], None), ([1, 5], {"rate": [1, 5]})):
        model = ph.HMM(2, [0.9, 0.1], [[0.9, 0.1], [0.1, 0.9]], ph.Poisson(rate))
        assert ph.log_likelihood(programs.with_params, counts, params) == pytest.approx(
            ph.log_likelihood(model, counts)
        )
    assert "rate" not in pyro.get_param_store()


def test_a_minibatch_is_widened_to_all_the_data():
    def program(rolls):
        with pyro.plate("sequences", len(rolls), subsample_size=1) as batch:
            programs.plain(rolls[batch].T)

    rolls = torch.stack([ROLLS, ROLLS.flip(0), ROLLS.roll(1)])
    assert ph.log_likelihood(program, rolls) == pytest.approx(sum(ph.log_likelihood(programs.plain, r) for r in rolls))


def test_later_runs_stop_before_the_loop():
    finished = []

    def program(rolls):
        programs.with_priors(rolls)
        finished.append(True)

    adapted = ph.marginalize(WithChain(program))
    adapted(ROLLS)
    finished.clear()
    adapted(ROLLS)
    assert not finished


def test_another_structure_counts_early_evidence_once_and_no_prior():
    def program(rolls):
        pyro.sample("scale", dist.Exponential(1.0))
        pyro.factor("early", tensor(-2.0))
        indexes_a_list(rolls)

    assert ph.log_likelihood(program, ROLLS, {"scale": 3.0}) == pytest.approx(by_pyro(programs.from_zero, ROLLS) - 2)


def test_a_move_too_rare_for_a_float_is_not_taken_for_zero():
    def program(levels):
        x = 0
        for t in pyro.markov(range(len(levels))):
            x = pyro.sample(f"x_{t}", dist.Categorical(logits=tensor([[0, -1000], [-1000, 0]])[x]))
            pyro.sample(f"y_{t}", dist.Normal(100.0 * x, 1.0), obs=levels[t])

    assert ph.log_likelihood(program, tensor([0, 100])) == pytest.approx(-1000 - np.log(2 * np.pi))
    with pytest.raises(ValueError, match="too small for a float"):
        ph.viterbi(program, tensor([0, 100]))


def reads_its_neighbour(rolls):
    with pyro.plate("sequences", len(rolls)):
        x = pyro.sample("x", dist.Categorical(PI))
        pyro.sample("y", dist.Categorical(B[x.roll(1)]), obs=rolls)


def continuous_between(rolls):
    x = pyro.sample("x", dist.Categorical(PI))
    pyro.sample("y", dist.Poisson(pyro.sample("rate", dist.Gamma(1.0 + x, 1.0))), obs=rolls[0])


def indexes_a_list(rolls):
    x = 0
    for t in pyro.markov(range(len(rolls))):
        x = pyro.sample(f"x_{t}", dist.Categorical(list(A)[x]))
        pyro.sample(f"y_{t}", dist.Categorical(B[x]), obs=rolls[t])


def too_wide(rolls):
    x = 0
    for t in range(200):
        x = pyro.sample(f"x_{t}", dist.Categorical(logits=torch.arange(1000.0) * (x + t)))


def beside_a_chain(rolls):
    ph.hidden_chain("z", A[pyro.sample("regime", dist.Categorical(PI))], A, dist.Categorical(B), obs=rolls)


@pytest.mark.parametrize(
    ("program", "params", "cause"),
    [
        (reads_its_neighbour, None, "'x' or what it emits reads other elements of its plate"),
        (continuous_between, {"rate": 1.0}, "'rate' is an unknown whose distribution depends on the hidden state 'x'"),
        (indexes_a_list, None, "indexing a list"),
        (too_wide, None, "'x_1' and the steps like it need a table of 199,000,000"),
        (beside_a_chain, None, "'regime' is discrete and unknown"),
        (poutine.scale(programs.plain, 2.0), None, "poutine.scale"),
        (lambda _: pyro.sample("x", dist.Categorical(PI).mask(False)), None, "do not sum to one"),
    ],
)
def test_what_cannot_be_handled_is_refused_with_its_cause(program, params, cause):
    with pytest.raises(ValueError, match=cause):
        ph.smooth(program, ROLLS, params)


def test_a_discrete_site_in_params_is_a_parameter():
    expected = ph.log_likelihood(ph.HMM(3, A[2], A, ph.Categorical(B)), ROLLS)
    assert ph.log_likelihood(beside_a_chain, ROLLS, {"regime": 2}) == pytest.approx(expected)


def test_a_site_that_only_one_move_declares_is_noticed():
    with pytest.raises(ValueError, match="'rare' exists"):
        ph.smooth(lambda _: site_at_one_pair_of_states(), None)
