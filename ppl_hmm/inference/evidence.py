"""The mass of a problem's density, by bridge sampling from a posterior's draws.

Relabelling folds the space onto one region of it, of which each labelling is a copy. So the mass of that region is
measured, with proposals outside it counted as misses, and multiplied by the number of labellings. That is exact
however far the labellings overlap, and costs the same for any number of them.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import logsumexp

from ppl_hmm.chain.declaration import as_numpy
from ppl_hmm.chain.running import isolated
from ppl_hmm.chain.transforms import Sticks
from ppl_hmm.inference.bridge import Proposal, bridged
from ppl_hmm.inference.diagnostics import r_hat_and_ess
from ppl_hmm.inference.gradient_search import GradientSearch
from ppl_hmm.inference.hmm_problem import HMMProblem
from ppl_hmm.inference.lbfgs import checked
from ppl_hmm.inference.multistart import MOST_RIVALS, RACE_TOL
from ppl_hmm.inference.problem import Problem
from ppl_hmm.inference.starts import HMMStarts
from ppl_hmm.inference.walk import Walk
from ppl_hmm.kernels.dirichlet import TINY
from ppl_hmm.model.arrays import Values
from ppl_hmm.model.as_program import sample_sites
from ppl_hmm.model.default_priors import HalfStudentT, MatrixF
from ppl_hmm.model.resolution import Ceiling
from ppl_hmm.process import serial_blas
from ppl_hmm.progress import tick

_SECONDS = 2.0  # of evaluations, roughly, unless the least numbers of points take longer
_POINTS = 2000, 16_000  # the least and the most, of draws and of proposals
_GOOD_ERROR = 0.5
_LEAST_OVERLAP = 25  # points
_GOOD_R_HAT = 1.05
# In logs, how far a mode's ratio of density to proposal passes the best's if the draws seldom reach it, or never.
_MISSED, _UNREACHED = 3.0, 12.0
_SAME_DENSITY = 0.02  # in logs, from draw to draw
_NEGLIGIBLE = 5.0  # in logs, a mode so far below the best


class Measured(NamedTuple):
    log: float
    variance: float
    troubles: tuple[str, ...] = ()


@serial_blas
def log_mass(problem: Problem, values: Values, chains: int, rng: np.random.Generator) -> Measured:
    """Each half of every chain is bridged to a proposal that is fitted to the other half."""
    density, count = problem.density, max(map(len, values.values()))
    budget = int(np.clip(min(_SECONDS / density.seconds, 4 * count), *_POINTS))
    kept = np.arange(count).reshape(chains, -1)[:, :: math.ceil(count / 2 / budget)]
    kept = np.array(np.split(kept[:, : kept.shape[1] // 2 * 2], 2, 1))  # (halves, chains, draws)
    draws = _points_of(problem, {name: value[kept.ravel()] for name, value in values.items()}, rng)
    draws = _points_of(problem, problem.relabelled(draws, 0, "aligned").values, rng)
    proposals = [Proposal.fitted_to(half) for half in np.split(draws, 2)[::-1]]
    proposed = np.concatenate([own.draw(budget // 2, rng) for own in proposals])

    # The region depends a little on the points that are folded, so they are all folded together.
    together, pivot = np.concatenate([draws, proposed]), int(proposals[0].log_density(draws).argmax())
    heights = _heights(problem, proposed)
    together[len(draws) :][heights == -np.inf] = draws[pivot]  # these may have no values at all
    folded, given = problem.relabelled(together, pivot, "aligned"), density.values(together[len(draws) :])
    for name in given.keys() & folded.values.keys():
        if len(own := folded.values[name]) == len(together):
            heights[~np.isclose(own[len(draws) :], given[name], 1e-9, 1e-12).reshape(len(heights), -1).all(1)] = -np.inf
    draws = _points_of(problem, {name: own[: len(draws)] for name, own in folded.values.items()}, rng)
    lp = _heights(problem, draws)
    halves = [
        bridged((at_draws - own.log_density(points)).reshape(chains, -1), at_proposed - own.log_density(its_proposed))
        for own, points, at_draws, its_proposed, at_proposed in zip(
            proposals, *(np.split(each, 2) for each in (draws, lp, proposed, heights))
        )
    ]
    log = float(np.mean([half.log_mass for half in halves]))
    # Each half's draws shape the other's proposal, so their errors are not taken to cancel.
    variance = sum(half.of_draws / 2 + half.of_proposals / 4 for half in halves)
    variance = max(variance, (halves[0].log_mass - halves[1].log_mass) ** 2 / 16) if log > -np.inf else np.inf

    troubles = []
    if (overlap := min(half.overlap for half in halves)) < _LEAST_OVERLAP or not variance < _GOOD_ERROR**2:
        troubles.append(
            f"{kept.size} draws are too few to map this posterior of {density.dimension} unknowns, as only about "
            f"{overlap:.0f} of them count. Ask sample_posterior for more draws, or use fewer states"
        )
    by_chain = np.concatenate(lp.reshape(kept.shape), 1).clip(-1e300)
    if by_chain.shape[1] >= 8 and not (r_hat := r_hat_and_ess(by_chain[None])[0][0]) < _GOOD_R_HAT:
        troubles.append(f"the chains disagree, with an R-hat of {r_hat:.2f} for their log density. Run them for longer")
    if (lp == -np.inf).any() or _is_clipped(problem, values):
        troubles.append("some draws lie on the very edge of what their priors allow. Use less sparse priors")
    parts = [
        Measured(log + folded.log_labellings, variance, tuple(troubles)),
        _other_labellings(problem, draws[lp.argmax()], proposals[0], folded.log_labellings, rng),
    ]
    if isinstance(problem, HMMProblem):
        parts += [_recoded(problem, folded.values, lp, rng), *_cut_from_the_priors(problem, rng)]
    return Measured(sum(p.log for p in parts), sum(p.variance for p in parts), sum((p.troubles for p in parts), ()))


def is_drawn_from(problem: Problem, values: Values, lp: np.ndarray, rng: np.random.Generator) -> bool:
    """Whether the log densities that a sampler recorded rise and fall with this one's, where that can be told.

    NUTS records them with the Jacobian of its coordinates, and Gibbs as a rule without.
    """
    density = problem.density
    has_spare_entries = any("used" in site["infer"] for site in density.survey.priors.values())
    if has_spare_entries or problem.random_effects().size or _has_logits(problem):
        return True
    some = np.arange(0, len(lp), len(lp) // 20)
    points = _points_of(problem, {name: value[some] for name, value in values.items()}, rng)

    def log_jacobian(walk: Walk) -> float:
        return sum(float(own.log_abs_det_jacobian(free, own(free)).sum()) for free, own in walk.free_values.values())

    gaps = _heights(problem, points) - lp[some]
    each = gaps, gaps - [density.walk(point, log_jacobian) for point in points]
    return any(not np.median(np.abs(own - np.median(own))) > _SAME_DENSITY for own in each)


def _has_logits(problem: Problem) -> bool:
    """Against a reference state, which relabelling changes."""
    sites = problem.model.parameters.values() if isinstance(problem, HMMProblem) else ()
    return any(dim.endswith("state_logit") for site in sites for dim in site.dims)


def _heights(problem: Problem, points: np.ndarray) -> np.ndarray:
    evaluate, heights = problem.density.new_evaluator(), np.empty(len(points))
    for number, point in enumerate(points):
        heights[number] = checked(evaluate, point)[0]
        tick()
    return heights


def _points_of(problem: Problem, values: Values, rng: np.random.Generator) -> np.ndarray:
    """The draws in the density's coordinates, with the smallest probabilities kept as they are."""
    density, count = problem.density, max(map(len, values.values()))
    if isinstance(problem, HMMProblem):
        values = {name: value for name, value in values.items() if name in problem.model.parameters}
        each = [problem.sites_of(values, draw) for draw in range(count)]
        values = {name: np.array([own[name] for own in each]) for name in each[0]}
    points, sites = np.empty((count, density.dimension)), {}
    with isolated(int(rng.integers(2**63))):
        for name, unknown in density.unknowns.items():
            value, transform = torch.tensor(values[name]).double(), density.survey.free_values[name][1]
            if value.isnan().any():  # entries beside fixed ones, which only follow their prior
                value = torch.where(value.isnan(), density.survey.priors[name]["fn"].sample((count,)), value)
            free = Sticks.from_logs(value.clamp(min=TINY).log()) if unknown.kind == "simplex" else transform.inv(value)
            points[:, unknown.place], sites[name] = (
                as_numpy(free).reshape(count, -1),
                as_numpy(value).reshape(value.shape),
            )
    points = np.nan_to_num(points, posinf=36.0, neginf=-700.0)
    again = density.values(points)
    if not all(np.allclose(again[name], value, 1e-6, 1e-9 * np.abs(value).max()) for name, value in sites.items()):
        # Some site's support or coordinates follow from other sites.
        located = [density.locate({name: own[draw] for name, own in sites.items()})[0] for draw in range(count)]
        points = np.where(density.of_kind("simplex"), points, located)
    return points


def _is_clipped(problem: Problem, values: Values) -> bool:
    """Whether probabilities have underflowed in many draws, so that their logs are lost."""
    simplexes = [name for name, unknown in problem.density.unknowns.items() if unknown.kind == "simplex"]
    return any(
        (values[n] < 1e5 * TINY).reshape(len(values[n]), -1).any(1).mean() > 0.01 for n in simplexes if n in values
    )


def _other_labellings(
    problem: Problem, best: np.ndarray, proposal: Proposal, log_counted: float, rng: np.random.Generator
) -> Measured:
    """Those that relabelling did not count and the draws never reached, found by climbing from swapped states."""
    density = problem.density
    log_all = sum(math.lgamma(chain.states + 1) for chain in density.survey.chains.values())
    is_hmm = isinstance(problem, HMMProblem)
    if len(problem.relabeller.symmetry.classes) == 1 if is_hmm else log_counted > log_all - 1e-9:  # type: ignore[attr-defined]
        return Measured(0.0, 0.0)
    search = GradientSearch(density, HMMStarts(problem) if is_hmm else None, 1000, None)  # type: ignore[arg-type]
    top = search.climbed(search.run_from(best), 1000, RACE_TOL)
    rivals = [run for run in search.relabellings(top, rng) if run.value > top.value - _NEGLIGIBLE]
    points = np.array([top.x, *(run.x for run in rivals)])
    points = _points_of(problem, problem.relabelled(points, 0, "aligned").values, rng)
    ratios = _heights(problem, points) - proposal.log_density(points)
    if not (are_missed := ratios[1:] > ratios[0] + _MISSED).any():
        return Measured(0.0, 0.0)
    tried = sum(min(math.factorial(chain.states) - 1, MOST_RIVALS) for chain in density.survey.chains.values())
    are_copies = (ratios[1:] > ratios[0] + _UNREACHED) & (
        np.abs([run.value - top.value for run in rivals]) < 20 * RACE_TOL
    )
    if are_copies.sum() == tried and not log_counted:  # the labels change nothing, though no site could be aligned
        return Measured(log_all, 0.0)
    masses = [0.0, *(run.value - top.value for run, is_missed in zip(rivals, are_missed) if is_missed)]
    trouble = (
        "the draws miss some labellings of the states that are about as likely as theirs, whose mass was only "
        "guessed. Sample without init=, or give the states priors that are all alike or clearly apart"
    )
    return Measured(added := float(logsumexp(masses)), added**2, (trouble,))


def _recoded(problem: HMMProblem, values: Values, lp: np.ndarray, rng: np.random.Generator) -> Measured:
    """A prior on logits may change a little with their reference state, and so differ between the labellings."""
    some = np.arange(0, len(lp), len(lp) // 500 + 1)
    if not _has_logits(problem):
        return Measured(0.0, 0.0)
    drawn = {name: own[some] for name, own in values.items() if len(own) > 1}
    shuffled = _points_of(problem, problem.relabeller.shuffled(drawn, rng), rng)
    return _log_mean(np.exp(_heights(problem, shuffled) - lp[some]))


def _cut_from_the_priors(problem: HMMProblem, rng: np.random.Generator) -> list[Measured]:
    """The default priors keep spreads above the data's resolution, and their densities do not make up for that."""
    model, kept = problem.resolved, []
    with isolated(int(rng.integers(2**63))):
        for name, site in model.parameters.items():
            if isinstance(prior := site.prior, HalfStudentT | MatrixF) and prior.least.any():
                shape = model.shapes[name][: len(model.shapes[name]) - len(prior.event_shape)]
                drawn = prior.expand(shape).sample((2**20 // math.prod(model.shapes[name]) + 100,))
                if isinstance(prior, MatrixF):
                    is_above = (torch.linalg.cholesky(drawn).diagonal(0, -2, -1) > prior.least * (1 + 1e-6)).all(-1)
                else:
                    is_above = drawn > prior.least ** (1 + prior.squared) * (1 + 1e-9)
                kept += list(as_numpy(is_above.double()).reshape(len(drawn), -1).T)
        if any(model.resolutions):
            ceiling = Ceiling(model, problem.layout)
            kept.append(np.exp([float(ceiling.log_factor(sample_sites(model))) for _ in range(500)]))
    return [Measured(-log, variance) for log, variance, _ in map(_log_mean, kept)]


def _log_mean(terms: np.ndarray) -> Measured:
    return Measured(float(np.log(terms.mean())), float(terms.var() / terms.mean() ** 2 / len(terms)))
