"""An animal that is either encamped or exploring, seen through the lengths of its steps and its turns."""

import pyro.distributions as dist

import ppl_hmm as ph

# Use it on ph.Sequences(tracks, by="ID"), with the columns step, angle and dist_water.
animal_movement = ph.HMM(
    ["encamped", "exploring"],
    A=ph.Formula("scale(dist_water)"),
    emission=ph.Independent(step=ph.ZeroInflated(ph.Emission(dist.Gamma)), angle=ph.Emission(dist.VonMises)),
)
