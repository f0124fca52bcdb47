"""Hidden Markov models as Pyro programs."""

from ppl_hmm.chain.distribution import HiddenMarkov
from ppl_hmm.chain.handlers import marginalize
from ppl_hmm.chain.sites import hidden_chain
from ppl_hmm.data.sequences import Sequences
from ppl_hmm.graphs import FactorGraph
from ppl_hmm.inference.diagnostics import ConvergenceWarning, DegenerateWarning, SlowProgramWarning
from ppl_hmm.inference.fit import Fit, fit
from ppl_hmm.inference.posterior import sample_posterior
from ppl_hmm.model.categorical import Categorical
from ppl_hmm.model.composite import Independent, Mixture, ZeroInflated
from ppl_hmm.model.emission import Emission
from ppl_hmm.model.formula import Formula
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.normal import DiagonalNormal, MultivariateNormal, Normal
from ppl_hmm.model.parameters import Partial, Shared
from ppl_hmm.model.poisson import Poisson
from ppl_hmm.model.priors import FlatInLogs, InverseWishart
from ppl_hmm.queries.best_paths import all_paths, best_paths
from ppl_hmm.queries.chances import chance_of, which_model
from ppl_hmm.queries.simulate import simulate
from ppl_hmm.queries.verbs import backward, filter, forward, log_joint, log_likelihood, sample_paths, smooth, viterbi
from ppl_hmm.version import __version__
from ppl_hmm.workflow.comparison import compare
from ppl_hmm.workflow.diagrams import plot_state_diagram, plot_trellis
from ppl_hmm.workflow.forecasts import forecast
from ppl_hmm.workflow.plots import plot_emissions, plot_history, plot_states, plot_transitions
from ppl_hmm.workflow.pointwise import pointwise_log_likelihood
from ppl_hmm.workflow.predictive import posterior_predictive, prior_predictive
from ppl_hmm.workflow.quantities import derived
from ppl_hmm.workflow.residuals import residuals
from ppl_hmm.workflow.result_plots import plot_forecast, plot_residuals
from ppl_hmm.workflow.storage import load, save
from ppl_hmm.workflow.stream import Stream

__all__ = [
    "HMM",
    "Categorical",
    "ConvergenceWarning",
    "DegenerateWarning",
    "DiagonalNormal",
    "Emission",
    "FactorGraph",
    "Fit",
    "FlatInLogs",
    "Formula",
    "HiddenMarkov",
    "Independent",
    "InverseWishart",
    "Mixture",
    "MultivariateNormal",
    "Normal",
    "Partial",
    "Poisson",
    "Sequences",
    "Shared",
    "SlowProgramWarning",
    "Stream",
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
    "marginalize",
    "plot_emissions",
    "plot_forecast",
    "plot_history",
    "plot_residuals",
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
