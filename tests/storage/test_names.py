"""Any name survives a posterior's netCDF file, and means to the verbs what it meant before."""

import arviz as az
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import ppl_hmm as ph

pytestmark = pytest.mark.filterwarnings("ignore::ppl_hmm.ConvergenceWarning")

ODD = ["a/b", "a_b", "/", "", ".", "..", " é\t%2F ", "a\0", "\udc80", "chain", "draw", "state", "original_names"]
ODD += ["_nc4_non_coord_a"]
Y = np.random.default_rng(0).normal(size=(40, len(ODD))) + 3 * (np.arange(40) // 10 % 2)[:, None]
QUICK = {"method": "laplace", "draws": 3, "chains": 1, "seed": 0}


def assert_survives(model, data, tmp_path):
    """Return the posterior, once it has given the same answers from a file, with every group that we add."""
    posterior = ph.sample_posterior(model, data, **QUICK)
    whole = ph.posterior_predictive(model, data, ph.pointwise_log_likelihood(model, data, posterior), seed=0)
    whole.to_netcdf(path := str(tmp_path / "posterior.nc"))
    ph.prior_predictive(model, data, draws=2, seed=0).to_netcdf(str(tmp_path / "prior.nc"))
    loaded = az.from_netcdf(path)
    assert list(loaded.posterior.data_vars) == list(posterior.posterior.data_vars)
    assert ph.log_likelihood(model, data, loaded) == ph.log_likelihood(model, data, posterior)
    assert np.isfinite(ph.log_likelihood(model, data, loaded.posterior.isel(chain=0, draw=0)))
    return loaded.posterior


def test_streams(tmp_path):
    frame = pd.DataFrame(Y, columns=pd.Index(ODD, object))
    frame["a/b"] = np.where(Y[:, 0] > 1, "x/y", "\0z")
    model = ph.HMM(2, emission=ph.Independent(dict.fromkeys(ODD, ph.Normal(scale=1.0)) | {"a/b": ph.Categorical()}))
    posterior = assert_survives(model, frame, tmp_path)
    assert posterior["a_b_B"].dims[2:] == ("state", "a_b_symbol") and " é\t%2F _loc" in posterior


def test_states_and_columns(tmp_path):
    model = ph.HMM(["a\0", "a_"], emission=ph.DiagonalNormal(scale=1.0))
    assert_survives(model, pd.DataFrame(Y, columns=pd.Index(ODD, object)), tmp_path)


@pytest.mark.parametrize("column", ["", "a/\0"])
def test_a_lone_column_and_its_times(column, tmp_path):
    frame = pd.DataFrame({column: Y[:, 0], "t/\0": np.arange(40)})
    assert_survives(ph.HMM(2, emission=ph.Normal()), ph.Sequences(frame, time="t/\0"), tmp_path)


@pytest.mark.parametrize("groups", [["in/out", "in_out"], ["coef", "term"], ["g", "g_term", "g_z"]])
def test_groups(groups, tmp_path):
    frame = pd.DataFrame({"y": Y[:, 0]} | {name: np.resize(["chain", "a/b", "\0z"], 40) for name in groups})
    model = ph.HMM(2, emission=ph.Normal(ph.Formula(" + ".join(f"(1 | `{name}`)" for name in groups)), 1.0))
    assert_survives(model, ph.Sequences(frame, columns="y"), tmp_path)


def test_sites_and_plates(tmp_path):
    def program(y):
        with pyro.plate("per/state", 2):
            shifts = [pyro.sample(name, dist.Normal(number / 9, 0.1)) for number, name in enumerate(ODD)]
        for name in ("step", "time", "seen/too"):
            pyro.sample(name, dist.Normal(shifts[0], 1.0).to_event(1), obs=torch.ones(2))
        loc = sum(shift * number / 50 for number, shift in enumerate(shifts)) + torch.tensor([0.0, 3.0])
        ph.hidden_chain("the/chain", [0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], dist.Normal(loc, 1.0), obs=y)

    posterior = assert_survives(program, Y[:, 0], tmp_path)
    assert len(posterior.data_vars) == len(ODD) and posterior["chain_"].dims == ("chain", "draw", "per_state")
    with pytest.raises(ValueError, match="original_names is damaged"):
        ph.smooth(program, Y[:, 0], posterior.to_dataset().assign_coords(original_names=["[1]"]))
