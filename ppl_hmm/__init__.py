"""Hidden Markov models as Pyro programs."""

from ppl_hmm.chain.distribution import HiddenMarkov
from ppl_hmm.chain.handlers import marginalize
from ppl_hmm.chain.sites import hidden_chain
from ppl_hmm.data.sequences import Sequences
from ppl_hmm.graphs import FactorGraph
from ppl_hmm.inference.diagnostics import ConvergenceWarning, DegenerateWarning, SlowProgramWarning
from ppl_hmm.inference.fit import Fit, fit
from ppl_hmm.inference.posterior import sample_posterior
from ppl_hmm.model.families.bernoulli import Bernoulli
from ppl_hmm.model.families.binomial import Binomial
from ppl_hmm.model.families.categorical import Categorical
from ppl_hmm.model.families.emission import Emission
from ppl_hmm.model.families.exponential import Exponential
from ppl_hmm.model.families.family import Family
from ppl_hmm.model.families.gamma import Gamma
from ppl_hmm.model.families.independent import Independent
from ppl_hmm.model.families.mixture import Mixture
from ppl_hmm.model.families.multivariate_normal import DiagonalNormal, MultivariateNormal
from ppl_hmm.model.families.negative_binomial import NegativeBinomial
from ppl_hmm.model.families.normal import Normal
from ppl_hmm.model.families.observed import Observed
from ppl_hmm.model.families.poisson import Poisson
from ppl_hmm.model.families.wrapped_cauchy import WrappedCauchy
from ppl_hmm.model.families.zero_inflated import ZeroInflated
from ppl_hmm.model.formula import Formula
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.parameters import Partial, Shared
from ppl_hmm.model.priors import FlatInLogs, InverseWishart
from ppl_hmm.model.transitions.continuous_time import ContinuousTime
from ppl_hmm.model.transitions.sticky_hdp import StickyHDP
from ppl_hmm.plots.diagrams import plot_state_diagram, plot_trellis
from ppl_hmm.plots.effect_plots import plot_effect
from ppl_hmm.plots.model_plots import plot_emissions, plot_history, plot_states, plot_transitions
from ppl_hmm.plots.prevalence import plot_prevalence
from ppl_hmm.plots.result_plots import plot_forecast, plot_residuals
from ppl_hmm.plots.sequence_plots import plot_sequences
from ppl_hmm.storage import load, save
from ppl_hmm.verbs.best_paths import all_paths, best_paths
from ppl_hmm.verbs.chances import chance_of, which_model
from ppl_hmm.verbs.comparison import compare
from ppl_hmm.verbs.effects import parameters_at
from ppl_hmm.verbs.exact import backward, filter, forward, log_joint, log_likelihood, sample_paths, smooth, viterbi
from ppl_hmm.verbs.forecasts import forecast
from ppl_hmm.verbs.marginal import marginal_likelihood
from ppl_hmm.verbs.pointwise import pointwise_log_likelihood
from ppl_hmm.verbs.predictive import posterior_predictive, prior_predictive
from ppl_hmm.verbs.quantities import derived
from ppl_hmm.verbs.residuals import residuals
from ppl_hmm.verbs.simulate import simulate
from ppl_hmm.verbs.stream import Stream
from ppl_hmm.version import __version__

__all__ = [
    "HMM",
    "Bernoulli",
    "Binomial",
    "Categorical",
    "ContinuousTime",
    "ConvergenceWarning",
    "DegenerateWarning",
    "DiagonalNormal",
    "Emission",
    "Exponential",
    "FactorGraph",
    "Family",
    "Fit",
    "FlatInLogs",
    "Formula",
    "Gamma",
    "HiddenMarkov",
    "Independent",
    "InverseWishart",
    "Mixture",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "Observed",
    "Partial",
    "Poisson",
    "Sequences",
    "Shared",
    "SlowProgramWarning",
    "StickyHDP",
    "Stream",
    "WrappedCauchy",
    "ZeroInflated",
    "__version__",
    "all_paths",
    "backward",
    "best_paths",
    "chance_of",
    "compare",
    "derived",
    "filter",
    "fit",
    "forecast",
    "forward",
    "hidden_chain",
    "load",
    "log_joint",
    "log_likelihood",
    "marginal_likelihood",
    "marginalize",
    "parameters_at",
    "plot_effect",
    "plot_emissions",
    "plot_forecast",
    "plot_history",
    "plot_prevalence",
    "plot_residuals",
    "plot_sequences",
    "plot_state_diagram",
    "plot_states",
    "plot_transitions",
    "plot_trellis",
    "pointwise_log_likelihood",
    "posterior_predictive",
    "prior_predictive",
    "residuals",
    "sample_paths",
    "sample_posterior",
    "save",
    "simulate",
    "smooth",
    "viterbi",
    "which_model",
]
