"""What the rest of the process sees of torch and Pyro, while a program runs and afterwards."""

import ast
import re
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from torch.nn import functional

import ppl_hmm as ph
from ppl_hmm.chain.running import exact_log_prob, isolated, unvalidated
from ppl_hmm.chain.widening import COMMON
from tests.support.pyro_reference import PI, A, tensor, two_levels
from tests.support.workflow_cases import posterior_of

PACKAGE = Path(ph.__file__).parent

pytestmark = pytest.mark.filterwarnings("ignore::ppl_hmm.ConvergenceWarning")  # of a few draws


def bystander():
    """Another thread's own use of torch and Pyro. It returns a random number."""
    assert torch.get_default_dtype() == torch.zeros(1).dtype == torch.float32
    assert torch.distributions.Distribution._validate_args is True and pyro.poutine.is_validation_enabled() is True
    with pytest.raises(ValueError, match="scale"):
        dist.Normal(0.0, -1.0)
    with poutine.trace() as tracer, pyro.plate("state", 10, subsample_size=3):
        draw = pyro.sample("loc", dist.Normal(pyro.param(f"own_{len(pyro.get_param_store())}", torch.zeros(())), 1.0))
    assert draw.shape == (3,) and len(tracer.trace.nodes) == 3
    return draw[0].item()


@pytest.mark.parametrize(
    "call",
    [
        lambda program, y: ph.simulate(program, y, seed=0),
        lambda program, y: ph.fit(program, y, seed=0, restarts=1),
        lambda program, y: ph.smooth(program, y, posterior_of({"loc": [0.0, 4.0]}, {"loc": [1.0, 3.0]})),
    ],
    ids=["simulate", "fit", "over draws"],
)
def test_another_thread_is_undisturbed_in_the_middle_of_a_run(call):
    drawn, filters = [], list(warnings.filters)

    def program(y):
        with pyro.plate("state", 2):
            loc = pyro.sample("loc", dist.Normal(tensor([0, 4]), 1.0))
            drawn.append(pool.submit(bystander).result())
        ph.hidden_chain("z", PI, A, dist.StudentT(4.0, loc, pyro.param("scale", tensor(1))), obs=y)

    with pyro.get_param_store().scope(), torch.random.fork_rng(), ThreadPoolExecutor(1) as pool:
        torch.manual_seed(0)
        call(program, two_levels(30))
        drawn.append(bystander())
        assert set(pyro.get_param_store()) == {f"own_{number}" for number in range(len(drawn))}
        torch.manual_seed(0)
        assert drawn == [bystander() for _ in drawn]
    assert warnings.filters == filters


@pytest.mark.parametrize(("in_torch", "in_pyro"), [(False, True), (True, False)])
def test_validation_is_left_as_it_was_set(in_torch, in_pyro):
    def program(y):
        loc = pyro.sample("loc", dist.Normal(tensor([0, 4]), 1.0).to_event(1))
        ph.hidden_chain("z", PI, A, dist.StudentT(4.0, loc, 1.0), obs=y)

    with pyro.validation_enabled(in_pyro):
        torch.distributions.Distribution.set_default_validate_args(in_torch)
        ph.smooth(program, y := two_levels(30), ph.sample_posterior(program, y, method="laplace", draws=5, seed=0))
        assert vars(torch.distributions.Distribution)["_validate_args"] is in_torch
        assert pyro.distributions.is_validation_enabled() is in_pyro


def test_validation_is_off_only_within_its_block():
    with unvalidated():
        with unvalidated():
            dist.Normal(0.0, -1.0)
        dist.Normal(0.0, -1.0)
    with pytest.raises(ValueError, match="scale"):
        dist.Normal(0.0, -1.0)


HALVES = torch.full((40,), 0.5, dtype=torch.float64)
DRAWS = {
    "rand": lambda: torch.rand(5, dtype=torch.float64),
    "randn_like": lambda: torch.randn_like(HALVES),
    "randint_like": lambda: torch.randint_like(HALVES, 3, 100),
    "randperm": lambda: torch.randperm(20),
    "bernoulli": lambda: HALVES.bernoulli(),
    "dropout": lambda: functional.dropout(HALVES),
    "gumbel_softmax": lambda: functional.gumbel_softmax(HALVES),
    "layer": lambda: torch.nn.Linear(3, 2, dtype=torch.float64).weight.detach(),
    "orthogonal": lambda: torch.nn.init.orthogonal_(torch.empty(3, 3, dtype=torch.float64)),
    **{
        type(each).__name__: each.sample
        for each in [
            *(kind(HALVES) for kind in (dist.Poisson, dist.Dirichlet, dist.Geometric, dist.Exponential)),
            *(kind(HALVES, 2 * HALVES) for kind in (dist.Normal, dist.Cauchy, dist.Gamma, dist.Laplace, dist.VonMises)),
            dist.Binomial(9, HALVES),
            dist.Multinomial(9, HALVES),
        ]
    },
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_private_generator_gives_torchs_own_draws(draw):
    before = torch.get_rng_state()
    with isolated(7):
        found = draw()
    assert torch.equal(torch.get_rng_state(), before)
    with torch.random.fork_rng():
        torch.manual_seed(7)
        assert torch.equal(found, draw())


def test_code_that_seeds_torch_seeds_the_private_generator():
    before = torch.get_rng_state()
    with isolated(1):
        torch.manual_seed(7)
        found = torch.randperm(20)
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(found, torch.randperm(20, generator=torch.Generator().manual_seed(7)))


COUNTS = torch.tensor([1, 3, 7])


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.tensor([[0.1]]),
        lambda: torch.full((2,), 0.1),
        lambda: torch.arange(0, 1, 0.1),
        lambda: torch.linspace(0, 1, 7),
        lambda: COUNTS / 10,
        lambda: 0.1 / COUNTS,
        lambda: COUNTS.lgamma(),
        lambda: (COUNTS > 2) * 0.1,
        lambda: torch.where(COUNTS > 2, 0.1, 0.7),
        lambda: torch.where(COUNTS > 2, COUNTS, 0.7),
        lambda: torch.xlogy(COUNTS, COUNTS),
        lambda: dist.Normal(0.1, 0.3).scale,
        lambda: dist.Gumbel(0.1, 0.3).mean,
        lambda: dist.Beta(0.1, 0.3).mean,
    ],
)
def test_what_torch_makes_by_default_is_made_in_float64(make):
    with isolated():
        found = make()
    torch.set_default_dtype(torch.float64)
    try:
        expected = make()
    finally:
        torch.set_default_dtype(torch.float32)
    assert found.dtype == torch.float64 and torch.equal(found, expected)


@pytest.mark.parametrize("kind", sorted(COMMON, key=str))
def test_the_families_that_run_with_no_mode_need_none(kind):
    arguments = {dist.Uniform: [0.1, 0.7], dist.MultivariateNormal: [[0.1], [[0.3]]], dist.Dirichlet: [[0.1, 0.7]]}
    arguments |= {dist.Categorical: [[0.1, 0.7]], dist.Bernoulli: [0.1]}
    made = kind(*map(tensor, arguments.get(kind) or [0.3] * len(kind.arg_constraints)))
    with isolated(0):
        values = made.sample([5])
        expected = exact_log_prob(made, values)
    assert torch.equal(exact_log_prob(made, values.long() if made.support.is_discrete else values), expected)


def test_the_import_needs_no_private_name():
    script = """if True:
        import pyro, torch
        del torch._C._len_torch_dispatch_stack, torch._C.DisableTorchFunction, torch.utils._pytree.tree_map_only
        del torch.utils._python_dispatch._disable_current_modes, torch.utils._python_dispatch.TorchDispatchMode
        del pyro.poutine.runtime._inspect
        import ppl_hmm
    """
    subprocess.run([sys.executable, "-c", script], cwd=PACKAGE.parent, check=True)


def test_private_names_of_torch_and_pyro_are_in_one_file():
    for source in set(PACKAGE.rglob("*.py")) - {PACKAGE / "_compat.py"}:
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.ImportFrom):
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            else:
                names = [ast.unparse(node)] if isinstance(node, ast.Attribute | ast.alias) else []
            for root, *parts in (name.split(".") for name in names if re.fullmatch(r"[\w.]+", name)):
                is_private = any(part.startswith("_") and not part.endswith("__") for part in parts)
                assert not (root in ("torch", "pyro") and is_private), (source, root, parts)
