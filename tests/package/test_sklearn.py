import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import ppl_hmm as ph
from ppl_hmm.sklearn import HMMEstimator

TRUTH = ph.HMM(3, [1, 0, 0], 0.85 * np.eye(3) + 0.05, ph.DiagonalNormal([[0, 0], [4, 0], [8, 5]], 1))
DRAWN = ph.simulate(TRUTH, 600, seed=0)
IN_ORDER = dict.fromkeys(
    ("check_methods_sample_order_invariance", "check_methods_subset_invariance"), "the rows are steps in order"
)


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([HMMEstimator(restarts=2)], expected_failed_checks=lambda _: IN_ORDER)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_a_grid_search_over_a_pipeline_finds_the_states():
    pipeline, grid = make_pipeline(StandardScaler(), HMMEstimator(random_state=0)), [1, 2, 3]
    search = GridSearchCV(pipeline, {"hmmestimator__n_components": grid}, cv=TimeSeriesSplit(2))
    assert np.mean(search.fit(DRAWN.observations).predict(DRAWN.observations) == DRAWN.path) > 0.98


def test_it_gives_the_verbs_answers_on_several_sequences():
    X, lengths = DRAWN.observations, [250, 350]
    estimator = HMMEstimator(3, ph.DiagonalNormal(), random_state=0).fit(X, lengths=lengths)
    assert estimator.score(X, lengths=lengths) == pytest.approx(estimator.fit_.log_likelihood)
    assert estimator.score(X) != pytest.approx(estimator.fit_.log_likelihood)
    expected = ph.smooth(estimator.fit_.model, [X[:250], X[250:]]).probs
    np.testing.assert_allclose(estimator.predict_proba(X, lengths), expected)
    drawn, states = estimator.sample(2000)
    np.testing.assert_allclose(drawn[states == 2].mean(0), [8, 5], atol=0.3)


def test_a_frame_keeps_its_names_and_its_symbols():
    frame = pd.DataFrame({"size": DRAWN.observations[:, 0], "kind": np.array(list("abc"))[DRAWN.path]})
    estimator = HMMEstimator(3, ph.Independent(size=ph.Normal(), kind=ph.Categorical()), random_state=0)
    assert np.mean(estimator.fit_predict(frame) == DRAWN.path) > 0.99
