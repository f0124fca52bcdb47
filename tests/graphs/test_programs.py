"""Graphs read from Pyro programs, against running the program on every assignment and against Pyro's enumeration."""

import itertools
import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from pyro import poutine
from pyro.infer import TraceEnum_ELBO, config_enumerate, infer_discrete

from ppl_hmm.chain.running import isolated
from ppl_hmm.graphs import FactorGraph


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


A = tensor([[0.6, 0.3, 0.1], [0.2, 0.5, 0.3], [0.1, 0.15, 0.75]])
CUBE = torch.linspace(0.05, 0.9, 9, dtype=torch.float64).reshape(3, 3)
ONE = tensor(1.0)


def chain():
    z = 0
    for t, y in enumerate([0.3, 2.1, 1.2]):
        z = pyro.sample(f"z{t}", dist.Categorical(A[z]))
        pyro.sample(f"y{t}", dist.Normal(z.double(), 0.7), obs=tensor(y))


def not_written_for_broadcasting():
    a, b = pyro.sample("a", dist.Categorical(A[0])), pyro.sample("b", dist.Categorical(A[2]))
    pyro.sample("c", dist.Bernoulli(CUBE[a][b]), obs=ONE)
    pyro.factor("total", -torch.stack([a, b]).sum() / 3)


def other_supports():
    coin = pyro.sample("coin", dist.Bernoulli(0.3))
    heads = pyro.sample("heads", dist.Binomial(3, 0.2 + 0.5 * coin))
    pick = pyro.sample("pick", dist.OneHotCategorical(logits=heads * A[0]))
    shift = pyro.deterministic("shift", pick @ tensor([0.0, 1, 3]))
    pyro.sample("y", dist.MultivariateNormal(shift * torch.ones(2), torch.eye(2)), obs=tensor([1.0, 2]))


def nested_plates():
    lean = pyro.sample("lean", dist.Bernoulli(0.4))
    with pyro.plate("rows", 2, dim=-2):
        row = pyro.sample("row", dist.Bernoulli(0.2 + 0.5 * lean))
        with pyro.plate("columns", 2, dim=-1):
            cell = pyro.sample("cell", dist.Bernoulli(0.3 + 0.4 * row))
            pyro.sample("y", dist.Normal(cell + lean, 1), obs=tensor([[0.0, 1], [2, -1]]))


def reads_a_whole_plate():
    with pyro.plate("coins", 3):
        x = pyro.sample("x", dist.Bernoulli(tensor([0.2, 0.5, 0.7])))
    pair = pyro.sample("pair", dist.Bernoulli(0.2 + 0.6 * x[1:]).to_event(1))
    pyro.sample("y", dist.Normal(x.sum() + pair[0], 0.5), obs=tensor(2.2))


def masks_and_scales():
    with pyro.plate("items", 3):
        with poutine.scale(scale=2.0):
            x = pyro.sample("x", dist.Bernoulli(0.3))
        with poutine.mask(mask=torch.tensor([True, False, True])), poutine.scale(scale=tensor([0.5, 1, 3])):
            pyro.sample("y", dist.Normal(x, 1), obs=tensor([1.0, 9, -1]))
        with poutine.mask(mask=x == 1):
            pyro.sample("w", dist.Poisson(2.0), obs=ONE)


def branches():
    cloudy = pyro.sample("cloudy", dist.Bernoulli(0.5))
    rain = pyro.sample("rain", dist.Bernoulli(0.8 if cloudy else 0.2))
    hose = pyro.sample("hose", dist.Bernoulli([0.5, 0.1][int(cloudy.item())]))
    pyro.sample("wet", dist.Bernoulli(0.99 if rain and hose else 0.9 if rain or hose else 0.01), obs=ONE)


def uses_a_site_in_one_branch_only():
    coins = [pyro.sample(f"c{i}", dist.Bernoulli(0.9)) for i in range(3)]
    pyro.sample("y", dist.Normal(coins[2] if coins[0] and coins[1] else 0.0, 0.5), obs=ONE)


def masks_in_python():
    coins = [pyro.sample(f"c{i}", dist.Bernoulli(0.9)) for i in range(3)]
    with poutine.mask(mask=all(coins)):
        pyro.sample("y", dist.Normal(0.0, 0.5), obs=ONE)


def through(convert):
    def program():
        a, b = pyro.sample("a", dist.Categorical(A[0])), pyro.sample("b", dist.Categorical(A[1]))
        pyro.sample("y", dist.Normal(torch.as_tensor(convert(a, b), dtype=torch.float64), 1), obs=tensor(1.5))

    return program


def write_to_a_view(a, b):
    buffer = torch.zeros(2)
    view = buffer[:1]
    buffer[0] = a
    return view.sum() + b


def fully_connected():
    spins = [pyro.sample(f"s{i}", dist.Categorical(A[i % 3])) for i in range(4)]
    wide = pyro.sample("wide", dist.Categorical(torch.arange(1.0, 5)))
    for (i, a), (j, b) in itertools.combinations(enumerate([*spins, wide % 3]), 2):
        pyro.factor(f"bond{i}{j}", CUBE[a, b] * (i - j / 2))


PROGRAMS = {
    program.__name__: program
    for program in (
        *(chain, not_written_for_broadcasting, other_supports, nested_plates, reads_a_whole_plate, masks_and_scales),
        *(branches, masks_in_python, uses_a_site_in_one_branch_only, fully_connected),
    )
} | {
    "list index": through(lambda a, b: [0.0, 2.0, 5.0][a] * b),
    "numpy": through(lambda a, b: np.array([0.0, 2.0, 5.0])[a.numpy()] + b.tolist()),
    "torch.tensor": through(lambda a, b: torch.tensor([a, b]).prod()),
    "slice": through(lambda a, b: len(A[:a]) * b),
    "boolean index": through(lambda a, b: len(A[torch.arange(3) < a]) * b),
    "in place": through(write_to_a_view),
}


def every_assignment(program):
    """Yield each assignment of the hidden sites, with the weight that Pyro's trace gives it."""
    with isolated():
        trace = poutine.util.prune_subsample_sites(poutine.trace(program).get_trace())
        choices = {}
        for name in trace.stochastic_nodes:
            fn = trace.nodes[name]["fn"]
            fn = getattr(fn, "base_dist", fn)
            support = fn.enumerate_support(expand=False).reshape(-1, *fn.event_shape)
            elements = itertools.product(support, repeat=fn.batch_shape.numel())
            choices[name] = [torch.stack(values).reshape(fn.batch_shape + fn.event_shape) for values in elements]
        for values in itertools.product(*choices.values()):
            at = dict(zip(choices, values))
            weight = poutine.trace(poutine.condition(program, at)).get_trace().log_prob_sum().exp().item()
            yield {name: value.squeeze().numpy() for name, value in at.items()}, weight


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_matches_its_own_density(name):
    listing = list(every_assignment(PROGRAMS[name]))
    total, top = sum(weight for _, weight in listing), max(weight for _, weight in listing)
    graph = FactorGraph.from_program(PROGRAMS[name])
    summed, best = graph.sum_product(), graph.max_product()
    assert summed.log_evidence == pytest.approx(math.log(total), abs=1e-9)
    assert best.log_prob == pytest.approx(math.log(top), abs=1e-9)
    for site in listing[0][0]:
        states = graph.variables[next(variable for variable in graph.variables if variable.split("[")[0] == site)]
        mean = sum(at[site] * weight for at, weight in listing) / total
        assert_allclose(summed.marginals[site] @ np.array(states), mean, atol=1e-9)
    [weight] = [w for at, w in listing if all(np.array_equal(at[site], best.assignment[site]) for site in at)]
    assert weight == pytest.approx(top)


def ragged(rolls):
    lengths, z = torch.tensor([4, 2, 3]), 0
    with pyro.plate("sequences", 3):
        for t in pyro.markov(range(4)):
            with poutine.mask(mask=t < lengths):
                z = pyro.sample(f"z_{t}", dist.Categorical(A[z]))
                pyro.sample(f"y_{t}", dist.Categorical(A.T[z]), obs=rolls[:, t])


def test_padded_sequences_match_pyros_enumeration():
    rolls = torch.tensor([[0, 2, 2, 1], [2, 1, 0, 0], [1, 2, 2, 0]])
    model, elbo = config_enumerate(ragged), TraceEnum_ELBO(max_plate_nesting=1)
    with isolated():
        loss = elbo.loss(model, lambda _: None, rolls)
        last = elbo.compute_marginals(model, lambda _: None, rolls)["z_1"].probs
        decoded = poutine.trace(infer_discrete(model, first_available_dim=-2, temperature=0)).get_trace(rolls)
    for program in (ragged, model):
        graph = FactorGraph.from_program(program, rolls)
        summed, best = graph.sum_product(), graph.max_product()
        assert len(graph.variables) == 9 and not graph.has_loops
        assert summed.log_evidence == pytest.approx(-loss)
        assert_allclose(summed.marginals["z_1"], last)
        for variable, state in best.assignment.items():
            assert decoded.nodes[variable[:3]]["value"][int(variable[4])] == state
    with pytest.raises(KeyError, match=r"z_2\[1\]' is masked"):
        summed.marginals["z_2"]


def test_a_masked_hidden_site_that_is_used_keeps_its_distribution():
    def program():
        with poutine.mask(mask=False):
            x = pyro.sample("x", dist.Bernoulli(0.2), infer={"enumerate": "parallel"})
        pyro.sample("y", dist.Bernoulli(0.1 + 0.5 * x), obs=ONE)

    with isolated():
        loss = TraceEnum_ELBO(max_plate_nesting=0).loss(program, lambda: None)
    assert FactorGraph.from_program(program).sum_product().log_evidence == pytest.approx(-loss)


def test_noisy_channel():
    def channel(received):
        bit = None
        for t, heard in enumerate(received, 1):
            bit = pyro.sample(f"bit{t}", dist.Bernoulli(0.5 if bit is None else 0.1 + 0.8 * bit))
            pyro.sample(f"heard{t}", dist.Bernoulli(0.2 + 0.6 * bit), obs=heard)

    best = FactorGraph.from_program(channel, [1.0, 1.0, 0.0, 1.0]).max_product("bit3")
    assert math.exp(best.log_prob) == pytest.approx(0.0373248)
    assert_allclose(best.messages["f(bit3)", "bit3"], [0.0288, 0.2592])
    assert_allclose(best.messages["f(bit4)", "bit3"], [0.18, 0.72])
    assert_allclose(best.messages["heard3", "bit3"], [0.8, 0.2])


def test_zeros_and_tiny_probabilities_are_not_clamped():
    def program(seen):
        z = pyro.sample("z", dist.Categorical(tensor([1, 1e-30, 0])))
        pyro.sample("y", dist.Bernoulli(tensor([0, 1e-30, 1])[z]), obs=ONE)
        pyro.sample("w", dist.Bernoulli(z / 2), obs=seen)

    summed = FactorGraph.from_program(program, ONE).sum_product()
    assert summed.marginals["z"].tolist() == [0, 1, 0]
    assert summed.log_evidence == pytest.approx(math.log(0.5e-60))
    with pytest.raises(ValueError, match="impossible: 'y'"):
        FactorGraph.from_program(program, ONE, params={"z": 0}).sum_product()


def test_an_observation_outside_a_support_rules_out_that_parent():
    def program():
        tosses = pyro.sample("tosses", dist.Categorical(torch.ones(4)))
        pyro.sample("heads", dist.Binomial(tosses.double(), 0.5), obs=tensor(2.0))

    assert_allclose(FactorGraph.from_program(program).sum_product().marginals["tosses"], [0, 0, 0.4, 0.6])


def with_a_parameter():
    bias = pyro.sample("bias", dist.Beta(2.0, 5.0))
    coin = pyro.sample("coin", dist.Bernoulli(bias))
    pyro.sample("y", dist.Bernoulli(0.1 + 0.5 * coin), obs=ONE)


def test_params_fix_continuous_sites_and_observe_discrete_ones():
    def evidence(**params):
        return math.exp(FactorGraph.from_program(with_a_parameter, params=params).sum_product().log_evidence)

    assert evidence(bias=0.2) == pytest.approx(0.2, rel=1e-12)
    assert evidence(bias=0.2, coin=1) == pytest.approx(0.12, rel=1e-12)
    with pytest.raises(ValueError, match=r"no site 'coyn'.*'coin'"):
        evidence(bias=0.2, coyn=1)


def test_params_reach_the_weights_of_a_module():
    net = torch.nn.Linear(1, 1)
    before = net.bias.item()

    def program():
        pyro.module("net", net)
        pyro.sample("x", dist.Bernoulli(logits=net(torch.zeros(1))[0]))

    graph = FactorGraph.from_program(program, params={"net$$$bias": [math.log(3)]})
    assert_allclose(graph.sum_product().marginals["x"], [0.25, 0.75])
    assert net.bias.item() == before


def test_a_long_chain_is_read_in_two_runs_without_markov():
    runs = []

    def program():
        runs.append(z := 0)
        for t in range(200):
            z = pyro.sample(f"z{t}", dist.Categorical(A[z]))

    graph = FactorGraph.from_program(program)
    assert_allclose(graph.sum_product().marginals["z199"], np.linalg.matrix_power(A.numpy(), 200)[0])
    assert len(runs) == 2


def test_a_covariance_for_each_state_keeps_a_chain_a_chain():
    def program():
        z = 0
        for t in range(15):
            z = pyro.sample(f"z{t}", dist.Categorical(A[z]))
            covariance = (1 + z) * torch.eye(2)
            pyro.sample(f"y{t}", dist.MultivariateNormal(torch.zeros(2), covariance), obs=torch.zeros(2))

    factors = FactorGraph.from_program(program).factors
    assert factors["y14"][0] == ("z14",)
    assert_allclose(factors["y14"][1], 1 / (2 * np.pi * np.arange(1, 4)))


def test_a_masked_observation_may_be_nan():
    def program(y):
        x = pyro.sample("x", dist.Bernoulli(0.5))
        with pyro.plate("days", 2), poutine.mask(mask=~y.isnan()):
            pyro.sample("y", dist.Bernoulli(0.2 + 0.6 * x), obs=y)

    assert_allclose(FactorGraph.from_program(program, tensor([1, math.nan])).sum_product().marginals["x"], [0.2, 0.8])


def test_float32_tables_are_read_in_float64():
    means, outside = torch.tensor([0.0, 1.0], dtype=torch.float32), dist.Bernoulli(torch.tensor(0.25).float())

    def program(y):
        z = pyro.sample("z", outside)
        pyro.sample("y", dist.Normal(means[z.long()], 1.0), obs=y)

    summed = FactorGraph.from_program(program, torch.tensor(0.5, dtype=torch.float32)).sum_product()
    assert summed.log_evidence == pytest.approx(-0.125 - math.log(2 * math.pi) / 2, abs=1e-14)


def test_a_dense_graph_is_read_in_several_designs():
    weights = np.random.default_rng(0).normal(size=(12, 12))

    def program():
        spins = [pyro.sample(f"s{i}", dist.Bernoulli(0.5)) for i in range(12)]
        for i, j in itertools.combinations(range(12), 2):
            pyro.factor(f"bond {i} {j}", weights[i, j] * spins[i] * (1 - spins[j]))

    factors = FactorGraph.from_program(program).factors
    for i, j in itertools.combinations(range(12), 2):
        assert_allclose(np.log(factors[f"bond {i} {j}"][1]), [[0, 0], [weights[i, j], 0]], atol=1e-12)


def test_global_state_is_left_alone():
    def program():
        pyro.sample("x", dist.Bernoulli(pyro.param("p", tensor(0.3))))

    generator, dtype = torch.get_rng_state(), torch.get_default_dtype()
    assert_allclose(FactorGraph.from_program(program).sum_product().marginals["x"], [0.7, 0.3])
    assert "p" not in pyro.get_param_store()
    assert torch.equal(torch.get_rng_state(), generator) and torch.get_default_dtype() == dtype
