"""Genome-length input: read where it lies, with no table of steps by states, and drawn from in pieces."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ppl_hmm as ph
from ppl_hmm.data.sequences import read
from ppl_hmm.engine.binding import bind
from ppl_hmm.inference.dispatch import problem_for
from ppl_hmm.kernels.paths import draw_paths
from tests.support import brute_force

STEPS = 12_000_000
PI, A = [0.6, 0.4], [[0.9, 0.1], [0.2, 0.8]]
B = [[0.4, 0.3, 0.2, 0.1], [0.1, 0.2, 0.3, 0.4]]
CASES = {
    "symbols": ("u1", [0, 1, 2, 3], ph.Categorical(B), ph.Categorical()),
    "signed": ("i1", [-2, -1, 1, 2], ph.Categorical(B, [-2, -1, 1, 2]), ph.Categorical()),
    "dice": ("i4", [1, 2, 3, 4], ph.Categorical(B, [1, 2, 3, 4]), ph.Categorical()),
    "letters": ("S1", list("ACGT"), ph.Categorical(B, "ACGT"), ph.Categorical()),
    "counts": ("u2", [0, 1, 5, 300], ph.Poisson([1, 200]), ph.Poisson()),
    "float32": ("f4", [0.25, 1.5, np.nan, 4], ph.Normal([1, 3], 1), ph.Normal()),
    "depths": ("i2", [-3, 0, 2, 5], ph.Normal([0, 3], 2), ph.Normal()),
}


def peak_of(job):
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore::ppl_hmm.ConvergenceWarning")
@pytest.mark.parametrize("case", CASES)
def test_a_memory_map_is_neither_copied_nor_widened(case, tmp_path):
    dtype, values, known, unknown = CASES[case]
    np.resize(np.array(values, dtype)[np.random.default_rng(0).integers(4, size=9973)], STEPS).tofile(tmp_path / "x")
    data, truth, model = np.memmap(tmp_path / "x", dtype, "r"), ph.HMM(2, PI, A, known), ph.HMM(2, emission=unknown)
    init = {name: parameter.values for name, parameter in truth.parameters.items()}

    def jobs(data):
        ph.log_likelihood(truth, data)
        assert np.isfinite(ph.fit(model, data, init=init, max_iter=1, tol=0).bic)

    jobs(data[:200_000])  # compiling takes memory of its own
    assert peak_of(lambda: jobs(data)) < STEPS * 0.75  # a copy would take a byte a step
    assert peak_of(lambda: np.array(data)) >= STEPS


@pytest.mark.filterwarnings("ignore::ppl_hmm.ConvergenceWarning")
def test_gibbs_takes_no_memory_a_step():
    data = np.resize(ph.simulate(ph.HMM(2, PI, A, ph.Poisson([1, 9])), 99_991, seed=0).observations.astype("u1"), STEPS)

    def sample(data):
        found = ph.sample_posterior(ph.HMM(2, emission=ph.Poisson()), data, draws=2, warmup=0, chains=1, thin=1, seed=0)
        assert_allclose(found.posterior["rate"].mean(("chain", "draw")), [1, 9], 0.02)

    sample(data[:1_500_000])
    assert peak_of(lambda: sample(data)) < STEPS


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("steps", [7, 5000])
def test_every_width_gives_what_a_list_gives(case, steps):
    dtype, values, known, unknown = CASES[case]
    picks = np.append(np.arange(4), np.random.default_rng(1).integers(4, size=steps - 4))
    narrow, wide = np.array(values, dtype)[picks], np.array(values, object)[picks]
    truth, model = ph.HMM(2, PI, A, known), ph.HMM(2, emission=unknown)
    assert_allclose(ph.smooth(truth, narrow).probs, ph.smooth(truth, wide).probs, atol=1e-12)
    fits = [ph.fit(model, data, restarts=1, max_iter=3, tol=0, seed=0) for data in (narrow, wide)]
    assert fits[0].params.coords == fits[1].params.coords
    assert_allclose(fits[0].history, fits[1].history, 1e-10)


@pytest.mark.parametrize("dtype", ["f4", "u1", "i1", "u2", "i2", "i4", "i8", "f2"])
def test_narrow_measurements_in_several_columns(dtype):
    rng = np.random.default_rng(2)
    values = rng.integers(-50 * (dtype[0] != "u"), 50, (1500, 3)).astype(dtype)
    if dtype[0] == "f":
        values[rng.random(values.shape) < 0.1] = np.nan
    model = ph.HMM(2, emission=ph.MultivariateNormal())
    fits = [ph.fit(model, data, restarts=1, max_iter=3, tol=0, seed=0) for data in (values, values.astype(float))]
    assert_allclose(fits[0].history, fits[1].history, 1e-12)


@pytest.mark.parametrize("stay", [0.7, 0.9995, 1.0])  # paths from a wrong guess meet the right one soon, late, never
def test_paths_and_their_counts_do_not_depend_on_the_pieces(stay):
    rng, moves = np.random.default_rng(3), np.where(np.eye(3), stay, (1 - stay) / 2)
    model = ph.HMM(3, [0.3, 0.3, 0.4], moves, ph.Normal([0, 0.01, 0.02], 1))
    steps = read(sequences := ph.Sequences([rng.normal(size=n) for n in (9000, 5, 20_000)], weights=[3, 2, 1]), 0)
    blocks, found = problem_for(model, sequences, "mle").blocks, []
    chain, theta = bind(model, sequences, None).chain().chain, blocks.pack(model.fixed_values)[0]
    for in_order in (True, False):
        plan, paths = steps.plan(3, in_order=in_order, weighted=True), np.empty((4, 29_005), np.int64)
        assert bool(len(plan.cut)) != in_order
        draw_paths(chain, plan, np.random.default_rng(0), paths)
        found.append((paths, blocks.data._replace(plan=plan).drawn(theta, 7)[1]))
    assert_array_equal(found[0][0], found[1][0])
    assert_allclose(found[0][1], found[1][1], atol=1e-7)
    assert found[1][1][:4].sum() == 3 * 9000 + 2 * 5 + 20_000


def test_paths_drawn_in_pieces_have_the_smoothed_probabilities():
    rng, moves = np.random.default_rng(4), np.array([[0.99, 0.01], [0.02, 0.98]])
    values = rng.normal(0.2, 1, 6000)
    exact = brute_force.by_recursion(np.array(PI), moves, brute_force.normal_scores([0, 0.4], 1, values))
    paths = ph.sample_paths(ph.HMM(2, PI, moves, ph.Normal([0, 0.4], 1)), values, draws=2000, seed=0)
    error = 5 * np.sqrt(0.25 / 2000)
    assert (
        np.abs(paths.mean(0) - exact.smoothed[:, 1]).max() < error < np.abs(paths.mean(0) - exact.filtered[:, 1]).max()
    )
    ahead = exact.smoothed[1:] / (exact.filtered[:-1] @ moves)
    switches = (exact.filtered[:-1] @ (moves * (1 - np.eye(2))) * ahead).sum(1)
    assert np.abs((paths[:, 1:] != paths[:, :-1]).mean(0) - switches).max() < error  # at a wrong seam, up to a half


def test_a_job_past_the_free_memory_is_refused_with_its_size(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**27))
    model, data = ph.HMM(2, PI, A, ph.Categorical(B)), np.zeros(20_000_000, "u1")
    for verb in (ph.smooth, ph.viterbi):
        with pytest.raises(
            ValueError, match=r"would take 0.[23] GiB, past the 0.1 GiB of memory that is free. Ask for"
        ):
            verb(model, data)
    assert np.isfinite(ph.log_likelihood(model, data))


@pytest.mark.filterwarnings("ignore::ppl_hmm.ConvergenceWarning")
def test_a_posterior_that_holds_no_data_can_still_replicate_them(monkeypatch):
    monkeypatch.setattr("ppl_hmm.inference.posterior.MOST_OBSERVED", 10)
    model, data = ph.HMM(2, PI, None, ph.Categorical(B)), np.arange(20) % 4
    posterior = ph.sample_posterior(model, data, draws=4, warmup=0, seed=0)
    assert "observed_data" not in posterior or "z_obs" not in posterior.observed_data
    assert_array_equal(ph.posterior_predictive(model, data, posterior).observed_data["z_obs"], data)


def test_bytes_are_letters_and_their_numbers_are_not_skipped_as_unknown():
    model = ph.HMM(2, PI, A, ph.Categorical(B, "ACGT", unknown="missing"))
    assert ph.log_likelihood(model, b"AcGNT") == ph.log_likelihood(model, ["A", "C", "G", None, "T"])
    assert ph.log_likelihood(model, "NnN") == pytest.approx(0)
    for steps in (1, 2000):
        with pytest.raises(ValueError, match=r"65 is not one of the 4 symbols .* pass data.view\(.S1.\)"):
            ph.log_likelihood(model, np.frombuffer(b"ACGT" * steps, np.uint8))
