"""Pyro programs as functions of one flat vector, and their comparison with the compiled tape."""

import numba
import numpy as np
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch.distributions import biject_to

from ppl_hmm.tape import FOREIGN_SIGNATURE, compile_density


class _FromVector(Messenger):
    """Takes each latent site from the next entries of `x`, or from zeros."""

    def __init__(self, x=None):
        self.x, self.used, self.log_jacobian = x, 0, 0.0

    def _pyro_sample(self, site):
        if site["is_observed"] or poutine.util.site_is_subsample(site):
            return
        transform = biject_to(site["fn"].support)
        shape = torch.Size(transform.inverse_shape(site["fn"].shape()))
        free = torch.zeros(shape) if self.x is None else self.x[self.used :][: shape.numel()].reshape(shape)
        self.used += shape.numel()
        site["value"] = transform(free)
        self.log_jacobian = self.log_jacobian + transform.log_abs_det_jacobian(free, site["value"]).sum()


def flatten(program):
    """The program's log density and latent values as a function of a vector, and that vector's length."""

    def function(x):
        with _FromVector(x) as source:
            trace = poutine.trace(program).get_trace()
        sites = {name: site for name, site in trace.nodes.items() if site["type"] == "sample"}
        kept = {name: site["value"] for name, site in sites.items() if site["value"].requires_grad}
        return trace.log_prob_sum() + source.log_jacobian, kept

    with _FromVector() as counter:
        program()
    return function, counter.used


def assert_matches_torch(function, dimension, points=None):
    """Compare at points that the compiler has not seen, and more tightly than its own check does."""
    random = np.random.default_rng(1)
    compiled = compile_density(function, np.zeros(dimension))
    evaluate = compiled.new_evaluator()
    for point in random.normal(size=(2, dimension)) if points is None else np.array(points, dtype=float):
        x = torch.tensor(point, requires_grad=True)
        result = function(x)
        expected, extras = result if isinstance(result, tuple) else (result, {})
        assert points is not None or expected.isfinite()
        value, gradient = evaluate(point)
        np.testing.assert_allclose(value, expected.item(), rtol=1e-10, atol=1e-10)
        np.testing.assert_allclose(gradient, torch.autograd.grad(expected, x)[0], rtol=1e-8, atol=1e-9)
        for name, values in compiled.extras(point).items():
            np.testing.assert_allclose(values, extras[name].detach(), rtol=1e-10, atol=1e-12, strict=False)
    return compiled


@numba.cfunc(FOREIGN_SIGNATURE, error_model="numpy")
def mixture_likelihood(values, gradient, integers):
    """sum_t log sum_k weights[k] exp(scores[t, k]), for weights (K,) and scores (T, K)."""
    steps, states, total = integers[0], integers[1], 0.0
    for t in range(steps):
        row, evidence = states * (t + 1), 0.0
        for k in range(states):
            evidence += values[k] * np.exp(values[row + k])
        for k in range(states):
            gradient[k] += np.exp(values[row + k]) / evidence
            gradient[row + k] += values[k] * np.exp(values[row + k]) / evidence
        total += np.log(evidence)
    return total
