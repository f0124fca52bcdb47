"""What is wrong with a fit, in words."""

import numpy as np

from ppl_hmm.engine.bound_chain import ImpossibleData
from ppl_hmm.inference.chain_blocks import has_hdp
from ppl_hmm.inference.diagnostics import ConvergenceWarning, DegenerateWarning, warn
from ppl_hmm.inference.output import Estimate
from ppl_hmm.inference.problem import Occupancy, Problem
from ppl_hmm.model.observations import evenly_spaced
from ppl_hmm.model.parameters import Params
from ppl_hmm.model.scales import is_ordinary

_AVOID_COLLAPSE = 'Use method="map" with priors that keep scales from zero, as the default ones do, or fewer states.'
_FEW_STEPS = 2.5


def warn_unless_converged(found: Estimate, max_iter: int, tol: float) -> None:
    history = found.history
    if found.collapsed:
        warn(
            f"The fit is degenerate: {found.collapsed}, where the objective has no bound. It was held at its last "
            f"valid value. {_AVOID_COLLAPSE}",
            DegenerateWarning,
        )
    elif not found.converged and tol > 0 and len(history) > max_iter:
        gain = f", and the last still gained {history[-1] - history[-2]:.3g}" if len(history) > 1 else ""
        warn(
            f"The fit has not converged: it stopped at max_iter={max_iter} updates{gain}. "
            "Raise max_iter, or go on with init=fit.",
            ConvergenceWarning,
        )
    elif not found.converged and tol > 0:
        warn(
            "The fit has not converged: no step raises the objective, although its gradient is not zero. It may be at "
            "a kink, a jump or the edge of what the model allows. Write constraints as the supports of the priors.",
            ConvergenceWarning,
        )


def warn_of_collapse(weight: float, sample: np.ndarray, steps: int, parameters: int) -> None:
    """Of a start that lost. Any few points allow a collapse, and rounding repeats many values: those are no news."""
    repeats = np.sort(np.unique(sample.reshape(len(sample), -1)[:, 0], return_counts=True)[1])
    rounded = 2.5 * (1 + (repeats[-5] - 1) * steps / len(sample)) if len(repeats) >= 5 else 0
    if weight > max(min(parameters, 4 * sample[0].size + 4) + 4, rounded):
        warn(
            "The likelihood is degenerate: it grows without bound as a state's variance collapses onto about "
            f"{weight:.0f} repeated values. This fit is the best local maximum away from that. {_AVOID_COLLAPSE}",
            DegenerateWarning,
        )


def warn_of_light_states(problem: Problem, params: Params, *, has_priors: bool) -> None:
    """A state that holds a step or two, or one wild value, has as a rule been spent on a mistake in the data."""
    if has_hdp(problem.resolved):  # its spare states are there to be light
        return
    try:
        occupancy = problem.occupancy(params)
    except ImpossibleData:  # a sequence of weight zero may be
        return
    if occupancy is None or occupancy.totals.sum() < 10 * len(occupancy.totals):
        return
    names, totals, steps, probs = occupancy
    for state in np.flatnonzero((totals < _FEW_STEPS) | _hold_a_fill_value(occupancy)):
        rows = [] if probs is None else np.flatnonzero(probs[:, state] > 0.5)[:3].tolist()
        if rows or (probs is None and totals[state] > 0.5):
            places = "; ".join(f"{steps.values[row : row + 1].tolist()[0]!r:.60} at {steps.where(row)}" for row in rows)
            warn(
                f"State {names[state]!r} holds only {max(round(totals[state]), 1)} of the steps"
                f"{': ' * bool(rows)}{places}. If that is a totals row, a fill value or another mistake, drop it or "
                "mark it as missing (NaN). Otherwise try fewer states.",
                DegenerateWarning,
            )
        elif not has_priors and totals[state] < 0.5:
            warn(
                f"State {names[state]!r} is empty: it holds {totals[state]:.2g} of the steps, so the data say nothing "
                "of its parameters. Try fewer states, or other starts.",
                ConvergenceWarning,
            )


def _hold_a_fill_value(occupancy: Occupancy) -> np.ndarray:
    """Which states have one value of some column at all their steps, wildly far from the rest of it."""
    _, totals, steps, probs = occupancy
    found = np.zeros(len(totals), bool)
    if probs is None or steps.values.dtype.kind not in "fiu":
        return found
    values = steps.values.reshape(len(probs), -1)
    for state in np.flatnonzero(totals < totals.sum() / 2):
        own = values[evenly_spaced(np.flatnonzero(probs[:, state] > 0.5), 50)]
        for column in np.flatnonzero((own == own[:1]).all(0) & (own[:1] != 0).all(0)) if len(own) else ():
            found[state] |= not is_ordinary(np.append(evenly_spaced(values[:, column], 1000), own[0, column]) * 1.0)[-1]
    return found
