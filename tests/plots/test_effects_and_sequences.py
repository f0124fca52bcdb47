"""What the plots of effects and of all the sequences show."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import ppl_hmm as ph
from tests.plots.test_plots import NAMED, NAMES, drawn, legend_of
from tests.support.common import PI
from tests.support.workflow_cases import posterior_of

FRAME = pd.DataFrame({"x": np.linspace(0, 2, 12), "w": np.arange(12.0) ** 2, "site": list("abb") * 4, "y": 0.0})
FRAME["id"] = np.repeat(list("uvwxyz"), 2)
DATA = ph.Sequences(FRAME, columns="y")
MODEL = ph.HMM(NAMES, PI, ph.Formula("site + x + w + (1 | id)"), NAMED.emission)
COEFFICIENTS, EFFECTS = np.array([[-2, 0.5, 1, 0.01], [-1, 0, -1, 0]]), np.linspace(-1, 1, 12).reshape(6, 2, 1)
VALUES = {"A_coef": COEFFICIENTS, "A_id_scale": np.ones((2, 1)), "A_id_z": EFFECTS}


def leaving(x, site=1, w=FRAME["w"].mean(), effect=0):  # noqa: B008
    return expit(-2 + 0.5 * site + x + 0.01 * w + effect)


def test_an_effect_has_its_band_with_the_others_at_typical_values():
    shifts = np.linspace(-1, 1, 101)
    posterior = posterior_of(*[VALUES | {"A_coef": COEFFICIENTS + np.array([shift, 0, 0, 0])} for shift in shifts])
    ax = drawn(ph.plot_effect, MODEL, DATA, posterior, x="x", of="A")
    x, y = ax.lines[0].get_data()
    assert_allclose([x[0], x[-1]], [0, 2])
    assert_allclose(y, leaving(x[:, None] + shifts).mean(1))
    band = ax.collections[0].get_paths()[0].vertices
    assert_allclose(np.unique(band[band[:, 0] == 0, 1]), leaving(np.array([-0.9, 0.9])))
    assert legend_of(ax) == [" → ".join(NAMES), " → ".join(NAMES[::-1])]
    assert ax.get_title("right").replace("\n", " ") == "90% intervals, site = b, w = 42.17"


def test_effects_by_a_category_a_number_and_a_group():
    options = {"of": "A", "state": NAMES[0], "x": "x"}
    ax = drawn(ph.plot_effect, MODEL, DATA, VALUES, by="site", at={"w": 0}, **options)
    assert legend_of(ax) == ["site = a", "site = b"] and not ax.collections
    assert_allclose([line.get_ydata()[0] for line in ax.lines], leaving(0, np.arange(2), 0))
    ax = drawn(ph.plot_effect, MODEL, DATA, VALUES, by="w", **options)
    assert_allclose([line.get_ydata()[0] for line in ax.lines], leaving(0, w=np.array([1, 36, 100])))
    ax = drawn(ph.plot_effect, MODEL, DATA, VALUES, **options | {"x": "id"})
    assert_allclose(ax.lines[0].get_ydata(), leaving(1, effect=EFFECTS[:, 0, 0]))
    assert [text.get_text() for text in ax.get_xticklabels()] == list("uvwxyz")
    assert len(drawn(ph.plot_effect, MODEL, DATA, VALUES, x="x", by="id").lines) == 12


def test_the_effect_of_a_lag():
    model = ph.HMM(1, emission=ph.Normal(ph.Formula("lag(y)", [[1, 0.5]]), 1))
    x, y = drawn(ph.plot_effect, model, [0.0, 4, None, 2], x="y", of="mean").lines[0].get_data()
    assert x[-1] == 4
    assert_allclose(y, 1 + x / 2)
    with pytest.warns(UserWarning, match="'stationary' does not change with 'y'.*Try of='loc'"):
        drawn(ph.plot_effect, model, [0.0, 4], x="y")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": "heat"}, "x: expected a column that the model reads.*'heat'"),
        ({"x": "x", "by": "x"}, "by: expected"),
        ({"x": "x", "of": "rate"}, "of: expected one of.*'mean_stay'"),
        ({"x": "x", "state": "c"}, "state: expected"),
    ],
)
def test_an_effect_that_is_not_there(options, message):
    with pytest.raises(ValueError, match=message):
        ph.plot_effect(MODEL, DATA, VALUES, **options)


def test_sequences_lie_on_their_times_and_count_by_their_weights():
    frame = pd.DataFrame(
        {"id": list("aaabb"), "day": [1, 2, 3, 3, 4], "y": [-9.0, 12, -9, 12, 12], "n": [1, 1, 1, 3, 3]}
    )
    data = ph.Sequences(frame, by="id", time="day", weights="n")
    mesh = (ax := drawn(ph.plot_sequences, NAMED, data)).collections[0]
    assert_array_equal(mesh.get_array().filled(-1), [[0, 1, 0, -1], [-1, -1, 1, 1]])
    assert_array_equal(mesh.get_coordinates()[[0, 1, -1], [0, 1, -1]], [[1, 0], [2, 1], [5, 4]])
    assert legend_of(ax) == NAMES and [text.get_text() for text in ax.get_yticklabels()] == ["a", "b"]
    first = drawn(ph.plot_sequences, NAMED, data, kind="shares").collections[0].get_paths()[0]
    assert [first.contains_point((3.5, share)) for share in (0.24, 0.26)] == [True, False]


def test_many_sequences_are_sorted_and_sampled():
    lengths = np.random.default_rng(0).permutation(1200) % 5
    data = [[-9.0] * (4 - length) + [12.0] * length for length in lengths]
    image = drawn(ph.plot_sequences, NAMED, data).collections[0].get_array()
    assert_array_equal(image.sum(1), np.arange(1000) // 200)
