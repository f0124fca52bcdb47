"""Has the US economy a calm regime and a volatile one? From a DataFrame to a checked model, a forecast and a file.

    python examples/business_cycle.py [picture.png]

The data are quarterly, 1959 to 2009, from the Federal Reserve Bank of St. Louis, as statsmodels bundles them.
"""

import sys
import tempfile
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from statsmodels.datasets import macrodata

import ppl_hmm as ph

frame = macrodata.load_pandas().data
frame["quarter"] = pd.PeriodIndex.from_fields(
    year=frame["year"].astype(int), quarter=frame["quarter"].astype(int), freq="Q"
)
frame["growth"] = 400 * np.log(frame["realgdp"]).diff()  # per cent a year
frame = frame.set_index("quarter").dropna()
known, latest = frame.loc[:"2006Q4"], frame.loc["2007Q1":]
data = ph.Sequences(known, columns="growth")

# The priors say that regimes last, and which of the two is which.
model = ph.HMM(
    ["calm", "volatile"],
    A=dist.Dirichlet(torch.tensor([[10.0, 1.0], [1.0, 10.0]])),
    emission=ph.Normal(dist.Normal(3.0, 3.0), variance=dist.InverseGamma(4.0, torch.tensor([12.0, 60.0]))),
)
before = ph.prior_predictive(model, data, draws=100, seed=0).prior_predictive["z_obs"]
print("Before the data, 90% of quarters lie within", np.quantile(before, [0.05, 0.95]).round(1))

table = ph.compare({"one regime": ph.HMM(1, emission=ph.Normal()), "two regimes": model}, data, seed=0)
print(table.round(2).to_string(), end="\n\n")

fit = ph.fit(model, data, seed=0)
posterior = ph.sample_posterior(model, data, seed=0)
print(fit, az.summary(posterior, var_names=["loc", "scale"]), ph.derived(model, data, posterior, seed=0), sep="\n\n")

residuals = ph.residuals(model, data, posterior, seed=0)
replicated = ph.posterior_predictive(model, data, posterior.isel(draw=slice(100)), seed=0).posterior_predictive["z_obs"]
memory = [pd.Series(series).autocorr() for series in replicated.to_numpy().reshape(-1, len(known))]
print(f"\nGrowth has an autocorrelation of {known['growth'].autocorr():.2f}; 90% of replicates have", end=" ")
print(f'{np.quantile(memory, [0.05, 0.95]).round(2)}. So loc=ph.Formula("lag(growth)") is worth a try.\n')

forecast = ph.forecast(model, data, posterior, steps=len(latest), seed=0)
print(forecast.summary().assign(actual=latest["growth"]).round(1), end="\n\n")

stream = ph.Stream(model, posterior, lag=2)
stream.update(known["growth"])
for quarter, growth in latest["growth"].items():
    now, earlier = stream.update(growth)[1], stream.smoothed[0, 1]
    print(f"{quarter}: growth {growth:5.1f}, volatile with {now:.2f}; {quarter - 2} in hindsight {earlier:.2f}")

with tempfile.TemporaryDirectory() as folder:
    ph.save(fit, path := Path(folder, "regimes.json"))
    print(f"\nSaved and loaded: log-likelihood {ph.log_likelihood(ph.load(path).model, data):.4f}")

figure, axes = plt.subplot_mosaic("SSS;ETQ;FFH", figsize=(12, 9), layout="constrained")
ph.plot_states(model, data, posterior, ax=axes["S"])
ph.plot_emissions(model, data, posterior, ax=axes["E"])
ph.plot_transitions(model, params=posterior, ax=axes["T"])
ph.plot_residuals(residuals, ax=axes["Q"])
ph.plot_forecast(forecast, ax=axes["F"])
ph.plot_history(fit, ax=axes["H"])
if len(sys.argv) > 1:
    figure.savefig(sys.argv[1], dpi=80)
