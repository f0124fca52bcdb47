"""A Dask bag gives what one process gives, however it is divided."""

import os
import pickle
import signal

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ppl_hmm as ph
from ppl_hmm.data.bags import Partitions
from ppl_hmm.inference.bag_problem import BagPasses

dask = pytest.importorskip("dask")
db = pytest.importorskip("dask.bag")
pytestmark = [pytest.mark.filterwarnings("ignore::ppl_hmm.ConvergenceWarning")]

PI, A = [0.6, 0.4], [[0.9, 0.1], [0.2, 0.8]]
FAMILIES = {
    "words": (ph.Categorical([[0.7, 0.298, 0.002], [0.1, 0.9, 0]], ["a", "b", "rare"]), ph.Categorical()),
    "counts": (ph.Poisson([2, 400]), ph.Poisson()),
    "measurements": (ph.Normal([0, 3], [1, 0.5]), ph.Normal()),
    "vectors": (ph.MultivariateNormal([[0, 0], [3, 1]], [[1, 0.5], [0.5, 1]]), ph.MultivariateNormal()),
}
LENGTHS = [40, 0, 5000, 1, 300, 17, 900, 3]
CUTS = [[], [1, 2, 2, 5], [1, 2, 3, 4, 5, 6, 7]]  # the second has a partition with no steps, and one with no sequence


def bag_of(items, cuts):
    ends = zip([0, *cuts], [*cuts, len(items)])
    return db.from_delayed([dask.delayed(items[start:stop], traverse=False) for start, stop in ends])


def case(family, lengths=LENGTHS):
    known, unknown = FAMILIES[family]
    truth, rng = ph.HMM(2, PI, A, known), np.random.default_rng(0)
    values = ph.simulate(truth, sum(lengths), seed=1).observations
    values = values.astype(object if family == "words" else float)
    values[rng.random(values.shape) < 0.03] = np.nan
    return truth, ph.HMM(2, emission=unknown), np.split(values, np.cumsum(lengths)[:-1])


def assert_same_fit(found, expected):
    assert found.params.coords == expected.params.coords
    assert_allclose(found.history, expected.history, 1e-9)
    assert_allclose(found.bic, expected.bic, 1e-9)
    for name, value in expected.params.items():
        assert_allclose(found.params[name], value, 1e-6, 1e-9)


@pytest.mark.parametrize(("family", "cuts"), [*zip(FAMILIES, CUTS + CUTS[1:2]), ("words", CUTS[2])])
def test_the_exact_verbs(client, family, cuts):
    truth, model, items = case(family)
    params = {name: parameter.values for name, parameter in truth.parameters.items()}
    bag = bag_of(items, cuts)
    assert_allclose(ph.log_likelihood(model, bag, params), ph.log_likelihood(truth, items), 1e-12)
    assert_allclose(*(ph.log_likelihood(truth, data, by="sequence") for data in (bag, items)), 1e-12)
    found, expected = ph.viterbi(truth, bag), ph.viterbi(truth, items)
    assert_allclose(found.log_prob, expected.log_prob, 1e-12)
    assert_array_equal(found[-2].path, expected[-2].path)
    assert_allclose([each.log_prob for each in found], [each.log_prob for each in expected], 1e-12)
    pd.testing.assert_frame_equal(found.to_frame(), expected.to_frame())
    assert_array_equal(np.concatenate([part.path for part in found.to_bag().compute(scheduler=client)]), expected.path)
    for verb in (ph.filter, ph.smooth):
        assert_allclose(verb(truth, bag, executor=client).probs, verb(truth, items).probs, atol=1e-12)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_default_fit_and_the_draws_of_gibbs(client, family):
    _, model, items = case(family)
    expected = ph.fit(model, items, seed=0)
    for cuts in CUTS[1:]:
        found = ph.fit(model, bag_of(items, cuts), seed=0)
        assert_same_fit(found, expected)
        assert repr(found.resolved) == repr(expected.resolved)
    bag, options = bag_of(items, CUTS[1]), {"draws": 5, "warmup": 10, "chains": 2, "thin": 1}
    draws = [
        ph.sample_posterior(model, data, seed=seed, **options) for data, seed in ((bag, 0), (items, 0), (items, 1))
    ]
    for name, drawn in draws[0].posterior.data_vars.items():
        assert_allclose(drawn, draws[1].posterior[name], 1e-6, 1e-9)
        assert not np.allclose(drawn, draws[2].posterior[name], 1e-6, 1e-9)
    for by in (None, "sequence"):
        assert_allclose(*(ph.log_likelihood(model, data, draws[0], by=by) for data in (bag, items)), 1e-12, 1e-12)


def test_labels_weights_and_a_duplicated_column(client):
    _, model, items = case("vectors", [200, 30, 500, 60])
    items = [np.nan_to_num(item)[:, [0, 1, 0]] for item in items]
    known = [1] * 3 + [None] * 27
    labelled, weighted = ph.Sequences(items[1], labels=known, weights=3), ph.Sequences(items[2:], weights=[2, 0])
    bag = bag_of([items[0], labelled, weighted], [2])
    data = ph.Sequences(items, labels=[None, known, None, None], weights=[1, 3, 2, 0])
    assert_same_fit(ph.fit(model, bag, seed=0), ph.fit(model, data, seed=0))


def test_columns_labels_and_blanks_are_read_alike_in_every_partition(client):
    truth, _, items = case("vectors", [30, 40])
    frames = [pd.DataFrame(items[0], columns=["a", "b"]), pd.DataFrame(items[1], columns=["a", "b"])[["b", "a"]]]
    assert_allclose(ph.log_likelihood(truth, bag_of(frames, [1])), ph.log_likelihood(truth, items))

    values, labels = [[0, 3, 6, 0.1], [3.1, 6, 6.2, 3]], [[0, 1, 2, 0], [1, 2, 2, 1]]  # the second could be names
    model, bag = (
        ph.HMM([1, 2, 3], emission=ph.Normal()),
        bag_of([ph.Sequences(v, labels=n) for v, n in zip(values, labels)], [1]),
    )
    assert_same_fit(ph.fit(model, bag), ph.fit(model, ph.Sequences(values, labels=labels)))

    words = [["I", " ", "a", "I"], ["the", "a", " ", "the", "I"]]
    assert_same_fit(*(ph.fit(ph.HMM(1), data, seed=0) for data in (bag_of(words, [1]), words)))


def test_a_fit_keeps_no_data_on_the_workers_and_a_result_declares_its_size(client):
    truth, model, items = case("measurements")
    fit = ph.fit(model, bag_of(items, [3]), restarts=1, seed=0)
    assert not hasattr(fit._problem.source, "parts") and "blocks" not in vars(fit._problem)
    result = ph.smooth(truth, bag_of(items, []))
    assert client.nbytes([result._results.held[0].key], summary=False).popitem()[1] > 3 * 8 * sum(LENGTHS)


def test_covariates_and_the_index_of_frames(client):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": np.repeat(list("abcd"), 30), "x": rng.normal(size=120), "y": rng.normal(size=120)})
    model = ph.HMM(2, PI, A, ph.Normal(ph.Formula("center(x)"), 1))
    data, params = ph.Sequences(frame, columns="y", by="id"), {"loc_coef": [[0.0, 1.0], [1.0, -1.0]]}
    bag = bag_of([ph.Sequences(rows, columns="y", by="id") for _, rows in frame.groupby("id")], [1, 3])
    with pytest.raises(ValueError, match="takes its coding from the data, and the bag's partitions differ"):
        ph.smooth(model, bag, params)
    pd.testing.assert_frame_equal(*(ph.smooth(model.resolve(data), each, params).to_frame() for each in (bag, data)))


def test_only_a_bounded_sample_and_statistics_leave_the_workers(client, monkeypatch):
    truth, model, _ = case("measurements")
    bag = db.range(8, npartitions=4).map(lambda seed: ph.simulate(truth, 500_000, seed=seed).observations)
    gather, received = Partitions.gather, []

    def measured(*arguments):
        received.append(len(pickle.dumps(found := gather(*arguments))))
        return found

    monkeypatch.setattr(Partitions, "gather", measured)
    fit = ph.fit(model, bag, seed=0)
    assert ph.viterbi(model, bag, fit).log_prob < fit.log_likelihood
    assert_allclose(fit.params["loc"], [0, 3], atol=0.01)
    assert sum(received) < 1e6  # of 32e6
    assert pickle.loads(pickled := pickle.dumps(fit)).bic == fit.bic
    assert len(pickled) < 1e5
    assert "needs the data" in repr(fit)


@pytest.mark.parametrize("method", ["expected", "drawn"])
def test_a_worker_that_dies_in_mid_fit_changes_nothing(client, monkeypatch, method):
    truth, model, items = case("measurements")
    init, options = (
        {name: site.values for name, site in truth.parameters.items()},
        {"draws": 5, "warmup": 0, "chains": 1, "thin": 1, "seed": 0},
    )

    def run(data):
        if method == "drawn":
            return ph.sample_posterior(model, data, **options).posterior["loc"]
        return ph.fit(model, data, init=init, max_iter=6, tol=0).history

    make_pass, killed, passes = getattr(BagPasses, method), [], []

    def with_a_death(self, *arguments):
        passes.append(None)
        if len(passes) == 3:
            holder = next(iter(client.who_has(self._parts.held).values()))[0]
            killed.append(client.run(os.getpid)[holder])
            os.kill(killed[0], signal.SIGKILL)
        return make_pass(self, *arguments)

    monkeypatch.setattr(BagPasses, method, with_a_death)
    assert_allclose(run(bag_of(items, CUTS[2])), run(items), 1e-9)
    assert killed[0] not in client.run(os.getpid).values()


def test_faults_are_named_as_in_one_process(client):
    truth, _, items = case("counts")
    items[4][7], items[6][0] = -1, 2.5
    with pytest.raises(ValueError, match="sequence 4, step 7: expected a count"):
        ph.log_likelihood(truth, bag_of(items, CUTS[2]))
    stuck, bag = ph.HMM(2, [1, 0], np.eye(2), ph.Categorical(np.eye(2))), bag_of([[0], [0, 0], [0, 1]], [1, 2])
    assert ph.log_likelihood(stuck, bag) == -np.inf
    with pytest.raises(ValueError, match="sequence 2, step 1: impossible"):
        ph.viterbi(stuck, bag)
    with pytest.raises(ValueError, match="sequence 2, step 1: impossible"):
        ph.fit(ph.HMM(2, None, np.eye(2), ph.Categorical(np.eye(2))), bag)


def test_what_needs_all_the_data_at_once_is_refused(client):
    truth, model, items = case("measurements", [20, 30])
    bag = bag_of(items, [1])
    for job in (
        lambda: ph.sample_posterior(model, bag, method="nuts"),
        lambda: ph.fit(ph.HMM(2, emission=ph.Normal(scale=dist.HalfNormal(1.0))), bag),
        lambda: ph.fit(ph.HMM(2, emission=ph.Normal(), durations=ph.Poisson()), bag),
        lambda: ph.sample_paths(truth, bag),
        lambda: ph.Sequences(bag),
        lambda: ph.compare({"one": model}, bag),
    ):
        with pytest.raises((TypeError, ValueError), match=r"bag\.compute\(\)"):
            job()
    with pytest.raises(ValueError, match="all are single letters"):
        ph.fit(ph.HMM(2), bag_of(list("ab" * 20), []))
    with pytest.raises(ValueError, match="the bag is empty"):
        ph.fit(model, bag_of([[]], [1]))


def test_a_bag_without_workers_says_how_to_start_them():
    truth, _, items = case("measurements", [20, 30])
    with pytest.raises(ValueError, match=r"dask\.distributed\.Client\(\)"):
        ph.log_likelihood(truth, bag_of(items, [1]))


def test_a_result_outlives_its_client_once_it_is_fetched(cluster):
    truth, _, items = case("measurements", [20, 30])
    with type(cluster)(cluster.scheduler.address, set_as_default=False) as client:
        fetched, left = (ph.viterbi(truth, bag_of(items, [1]), executor=client) for _ in range(2))
        copy = pickle.loads(pickle.dumps(fetched))
        with pytest.raises(IndexError, match="There are 2 sequence"):
            left[2]
    assert_array_equal(fetched[1].path, copy[1].path)
    with pytest.raises(RuntimeError, match=r"Call its \.compute\(\) before"):
        left[1]
