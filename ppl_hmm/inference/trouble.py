"""What is wrong with a fit, in words."""

import numpy as np

from ppl_hmm.inference.diagnostics import ConvergenceWarning, DegenerateWarning, warn
from ppl_hmm.inference.output import Estimate
from ppl_hmm.inference.problem import Occupancy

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


def warn_of_light_states(occupancy: Occupancy | None, *, has_priors: bool) -> None:
    """A state that holds a step or two has as a rule been spent on a mistake in the data."""
    if occupancy is None or occupancy.totals.sum() < 10 * len(occupancy.totals):
        return
    names, totals, steps, probs = occupancy
    for state in np.flatnonzero(totals < _FEW_STEPS):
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
