"""Every verb with every family and structure, each beside its fastest peer, or else beside the bare kernels.

Each verb meets each model through each interface. The state counts, data shapes and input forms take turns, so that
each of those meets each verb too.
"""

import argparse
import itertools
import tracemalloc
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from grid import FAMILIES
from numpy.testing import assert_allclose
from peers import dynamax_jobs, hmmlearn_model, padded_for_jax, statsmodels_model
from scipy.special import logsumexp, softmax
from scipy.stats import gmean
from timing import best_times
from tqdm import tqdm
from wide_cases import DRAWS, FORMS, SHAPES, WRITTEN, Case, models

import ppl_hmm as ph
from ppl_hmm.engine.binding import bind_one
from ppl_hmm.kernels import paths, viterbi
from ppl_hmm.kernels.forward import forward
from ppl_hmm.kernels.forward_backward import forward_backward

STATES = (3, 5, 7, 12)
IN_HMMLEARN = (*FAMILIES, "diagonal", "shared", "Multinomial", "Mixture", "stationary")
IN_STATSMODELS = ("stationary", "loc~x", "loc~lag", "A~x")
BY_EM = (*FAMILIES, "diagonal", "shared", "Mixture", "stationary", "loc~x", "loc~lag")
SCALED = (
    ("symbols", "HMM", "long"),
    ("Normal", "program", "ragged"),
    ("Gamma", "HMM", "long"),
    ("loc~x", "HMM", "ragged"),
)
PATHS, AHEAD, SWEEPS = 20, 7, 200


def has_closed_form(case):
    return case.family in (FAMILIES if case.interface == "program" else BY_EM)


def is_large(shape):
    return shape in ("ragged", "long")


def updates_in(case):
    return 1 if case.shape == "ten" else 10


def fit(case, method):
    """Some updates of EM from the truth. Gradients take other steps than a peer's EM, so both go on to the optimum."""
    stop = {"max_iter": updates_in(case), "tol": 0} if has_closed_form(case) else {"tol": 1e-3}
    return ph.fit(case.unknown, case.data(), method=method, init=case.init, **stop)


def streamed(case):
    """A running stream's next value, or on long data its next block."""
    stream, rows = ph.Stream(case.model, case.params), case.frame[["x", "y"]] if case.has_covariate else case.frame
    block = {"list": case.values.tolist(), "array": case.values}.get(case.form)
    if block is None:
        block = rows if case.has_covariate else rows[case.columns]
    stream.update(block)
    if len(case.lengths) == 1:
        assert_allclose(stream.log_likelihood, ph.log_likelihood(case.hmm, case.data()), 1e-9)
    return partial(
        stream.update, block if is_large(case.shape) else block.iloc[-1] if case.form == "frame" else block[-1]
    )


def our_jobs(case):
    """By verb, a function that prepares the call to be timed."""

    def call(verb, params=case.params, model=case.model, **options):
        return lambda: lambda: verb(model, case.data(), params=params, **options)

    def over_draws(verb, **options):
        return lambda: lambda: verb(case.unknown, case.data(), case.posterior, **options)

    like = case.data if case.has_covariate or len(case.lengths) > 1 else lambda: len(case.values)
    future = pd.DataFrame({"x": np.zeros(AHEAD)}) if case.has_covariate else None
    sampling = {"draws": SWEEPS // 2, "warmup": SWEEPS // 2, "chains": 2, "progress": False, "seed": 0}
    sampling |= {"thin": 1} if case.family in FAMILIES else {}
    return {
        **{verb.__name__: call(verb) for verb in (ph.log_likelihood, ph.forward, ph.backward, ph.filter, ph.smooth)},
        "log_joint": lambda: call(ph.log_joint, path=ph.viterbi(case.hmm, case.data()).path)(),
        "viterbi": call(ph.viterbi),
        "best_paths": call(ph.best_paths, k=3),
        "sample_paths": call(ph.sample_paths, draws=PATHS, seed=0),
        "simulate": lambda: lambda: ph.simulate(case.model, like(), case.params, seed=0),
        "fit map": lambda: partial(fit, case, "map"),
        "fit mle": lambda: partial(fit, case, "mle"),
        "sample_posterior": lambda: lambda: ph.sample_posterior(case.unknown, case.data(), **sampling),
        "forecast": call(ph.forecast, steps=AHEAD, future=future, draws=PATHS, seed=0),
        "pointwise": over_draws(ph.pointwise_log_likelihood, by="next"),
        "posterior_predictive": over_draws(ph.posterior_predictive, seed=0),
        "residuals": over_draws(ph.residuals, seed=0),
        "derived": over_draws(ph.derived, draws=DRAWS, seed=0),
        "Stream.update": lambda: streamed(case),
    }


def check(verb, case, found):
    """Against the HMM's likelihood, smoothing and Viterbi on a frame, which their own rows check against the peers."""
    model, data, ends = case.hmm, case.from_frame(), case.lengths.cumsum() - 1
    total, probs, best = ph.log_likelihood(model, data), ph.smooth(model, data).probs, ph.viterbi(model, data)
    same, steps = partial(assert_allclose, rtol=1e-8, atol=1e-8), len(case.values)
    noise = 5 / np.sqrt(steps)  # of a mean over the steps
    match verb:
        case "log_likelihood":
            same(found, total)
        case "log_joint":
            same(found, best.log_prob)
        case "forward":
            same(logsumexp(found[ends], 1).sum(), total)
        case "backward":
            assert_allclose(softmax(found + ph.forward(model, data), 1), probs, atol=1e-6)
        case "filter":
            same(found.probs[ends], probs[ends])
        case "smooth":
            same(found.probs, probs)
        case "viterbi" | "best_paths":
            same((found if verb == "viterbi" else found[0]).log_prob, best.log_prob)
        case "sample_paths":
            assert_allclose(probs[np.arange(steps), found].mean(), np.square(probs).sum(1).mean(), atol=noise / 4)
        case "simulate":
            assert found.observations.shape == case.values.shape
        case "fit map" | "fit mle":
            assert found.history[-1] >= found.history[0]
            if verb == "fit mle":
                same(found.history[0], total)
        case "sample_posterior":
            assert found.posterior.sizes["draw"] == SWEEPS // 2
        case "forecast":
            if "A" in case.truth and case.family != "durations":
                same(found.probs.reshape(-1, AHEAD, case.states)[:, 0], probs[ends] @ case.truth["A"])
        case "pointwise":
            same(found.log_likelihood["z_obs"].sum("step"), total)
        case "posterior_predictive":
            assert found.posterior_predictive["z_obs"].shape == (1, DRAWS, *case.values.shape)
        case "residuals":
            assert_allclose(found.uniform.mean(0), 0.5, atol=noise / 3)
        case "derived":
            assert len(found.switch_probs) == steps


def hmmlearn_job(verb, case):
    """Its call, and how to compare its answer with ours."""
    params = case.truth | {"pi": case.hmm.pi}
    model, same = hmmlearn_model(case.family, params), partial(assert_allclose, rtol=1e-9, atol=1e-9)

    def call(method):
        values, lengths = case.joined()
        return method(values.reshape(len(values), -1), lengths)

    def learn(values, lengths):
        stop = (updates_in(case),) if has_closed_form(case) else (5000, 1e-3)
        pseudocount = 0.5 if verb == "fit map" else 0.0
        return hmmlearn_model(case.family, params, *stop, pseudocount=pseudocount).fit(values, lengths)

    def is_as_good(ours, theirs):
        if verb == "fit mle" and has_closed_form(case):
            assert_allclose(ours.params["A"], theirs.transmat_, atol=1e-3)
        elif verb == "fit mle":
            assert ours.log_likelihood > call(theirs.score) - 0.1
        elif is_large(case.shape):  # the priors of the emissions differ
            assert_allclose(ours.params["A"], theirs.transmat_, atol=0.03)

    if verb.startswith("fit") and case.family != "stationary":
        return partial(call, learn), is_as_good
    last = case.values[-1:].reshape(1, -1)
    return {
        "log_likelihood": (partial(call, model.score), same),
        "smooth": (partial(call, model.predict_proba), lambda ours, theirs: same(ours.probs, theirs)),
        "viterbi": (partial(call, model.decode), lambda ours, theirs: same(ours.log_prob, theirs[0])),
        "simulate": (lambda: [model.sample(length) for length in case.lengths], None),
        # It has no stream, and scoring the same values is the least that one would cost.
        "Stream.update": (partial(call, model.score) if is_large(case.shape) else partial(model.score, last), None),
    }.get(verb)


def dynamax_job(verb, case):
    names = {"log_likelihood": "likelihood", "filter": "filtering", "smooth": "smoothing", "viterbi": "Viterbi"}
    if not (name := (names | {"fit mle": "EM"}).get(verb)):
        return None
    jobs, mask = dynamax_jobs(case.family, case.truth, case.values, case.lengths, updates_in(case))

    def agree(ours, theirs):
        if verb == "viterbi":
            assert (ours.path == theirs[mask]).mean() > 0.9  # its padding pulls at the ends of the paths
        elif verb == "fit mle":
            assert_allclose(ours.params["A"], theirs, atol=1e-3)
        else:
            assert_allclose(getattr(ours, "probs", ours), theirs[mask] if theirs.ndim else theirs, 1e-9, 1e-9)

    return lambda: (padded_for_jax(*case.joined()), np.asarray(jobs[name]()))[1], agree


def statsmodels_job(verb, case):
    """It takes one sequence. Its fits are in structure.py."""
    if verb not in ("log_likelihood", "filter", "smooth") or len(case.lengths) > 1:
        return None

    def call():
        y, x = np.asarray(case.joined()[0]), case.frame["x"].to_numpy() if case.has_covariate else None
        model, params = statsmodels_model(case.family, case.truth, y, x)
        if verb == "log_likelihood":
            return model.loglike(params)
        found = getattr(model, verb)(params, return_raw=True)
        return (found.filtered_marginal_probabilities if verb == "filter" else found.smoothed_marginal_probabilities).T

    def agree(ours, theirs):
        assert_allclose(ours if verb == "log_likelihood" else ours.probs[-len(theirs) :], theirs, 1e-8, 1e-7)

    return call, agree


def peers_of(verb, case):
    found = {
        "hmmlearn": case.family in IN_HMMLEARN and hmmlearn_job(verb, case),
        "dynamax": case.family in FAMILIES and is_large(case.shape) and dynamax_job(verb, case),
        "statsmodels": case.family in IN_STATSMODELS and statsmodels_job(verb, case),
    }
    return {name: job for name, job in found.items() if job}


def bare_kernel(verb, case, found):
    """The recursion that the verb needs, on a chain that is already bound, and how many times it needs it."""
    decodes = verb in ("viterbi", "best_paths")
    bound = bind_one(verb, case.hmm, case.from_frame(), None, None, as_logs=decodes)
    chain, plan, steps, rng = bound.chain, bound.plan(), len(case.values), np.random.default_rng(0)
    if decodes:
        return partial(viterbi.viterbi, chain, plan, steps), 3 if verb == "best_paths" else 1
    if verb in ("forward", "backward"):
        return partial(bound.messages, verb == "backward"), 1
    if verb in ("simulate", "posterior_predictive"):
        return partial(
            paths.draw_from_prior, chain.transitions, bound.steps.offsets, rng
        ), 1 if verb == "simulate" else DRAWS
    if verb == "sample_paths":
        return partial(paths.draw_paths, chain, plan, rng, np.empty((PATHS, steps), np.int64)), 1
    if verb in ("log_likelihood", "log_joint", "forecast"):
        return partial(forward, chain, plan), 1
    times = {"smooth": 1, "filter": 1, "Stream.update": 1 if is_large(case.shape) else 1 / steps}.get(verb, DRAWS)
    if verb in ("filter", "Stream.update", "pointwise", "residuals"):
        return partial(forward, chain, plan, bound.table()), times
    if verb == "sample_posterior":  # a step of NUTS takes a dozen gradients or so
        times = 2 * SWEEPS * (1 if case.family in FAMILIES else found.sample_stats["n_steps"].mean().item())
    return partial(forward_backward, chain, plan, bound.table(), 0), len(found.history) if verb.startswith(
        "fit"
    ) else times


class Row(NamedTuple):
    verb: str
    interface: str
    case: str
    ours: float
    rival: str
    theirs: float


def measure(verb, case):
    ours, peers = our_jobs(case)[verb](), peers_of(verb, case)
    check(verb, case, found := ours())
    for call, agree in peers.values():
        theirs = call()
        if agree:
            agree(found, theirs)
    kernel, repeats = (None, 1) if peers else bare_kernel(verb, case, found)
    rivals = {name: call for name, (call, _) in peers.items()} or {"kernel": kernel}
    times = best_times({"ours": ours} | rivals, rounds=5, seconds=0.01, budget=0.4)
    own, rival = times.pop("ours"), min(times, key=times.get)
    return Row(verb, case.interface, str(case), own, rival, times[rival] * repeats)


def settings(verbs):
    """Each row's verb, and the arguments of its Case."""
    kinds = [(family, "HMM") for family in models(3)] + [(family, "program") for family in WRITTEN]
    for (v, verb), (m, (family, interface)) in itertools.product(enumerate(verbs), enumerate(kinds)):
        states, shape, form = STATES[(v // 4 + m + m // 4) % 4], list(SHAPES)[(v + m) % 4], FORMS[(v + m) % 3]
        if shape == "long" and family == "loc~lag":
            shape = "ragged"  # its data are simulated a step at a time, all the sequences side by side
        if is_large(shape) and family == "durations":
            states = min(states, 5)  # each has dozens of ages
        if verb == "sample_posterior" and family not in FAMILIES:
            states, shape = 3, "137"  # NUTS takes thousands of passes
        elif verb.startswith("fit") and family not in (FAMILIES if interface == "program" else BY_EM):
            states, shape = 3, "137" if shape == "ten" else shape  # few steps leave no optimum to climb to
        elif verb.startswith("fit") and shape == "137":
            states = min(states, 5)  # so that no state is left without steps
        yield verb, (family, interface, states, shape, form)


def report(rows):
    heading = "| verb | model | interface | states | data | form | ms | {} | ms | {} |\n" + "|---" * 10 + "|"
    raced, bare = ([row for row in rows if (row.rival == "kernel") == is_bare] for is_bare in (False, True))
    for own, titles in ((raced, ("peer", "its time over ours")), (bare, ("beside", "our time over it"))):
        print("\n" + heading.format(*titles))
        for row in sorted(own, key=lambda row: row.theirs / row.ours):
            ratio = row.theirs / row.ours if own is raced else row.ours / row.theirs
            times = f"{1e3 * row.ours:.4g} | {row.rival} | {1e3 * row.theirs:.4g}"
            print(f"| {row.verb} | {row.case} | {times} | {ratio:.2f} |")
    print("\nThe peer's time over ours: geometric mean (least). Ours over the bare kernel's: median (most).\n")
    print("| verb | HMM, peer | program, peer | HMM, kernel | program, kernel |\n" + "|---" * 5 + "|")
    for verb in dict.fromkeys(row.verb for row in rows):
        cells = []
        for own, interface in itertools.product((raced, bare), ("HMM", "program")):
            ratios = np.array([row.theirs / row.ours for row in own if row[:2] == (verb, interface)])
            if not len(ratios):
                cells.append("")
            elif own is raced:
                cells.append(f"{gmean(ratios):.2g} ({ratios.min():.2g})".replace("e+0", "e"))
            else:
                cells.append(f"{np.median(1 / ratios):,.0f} ({1 / ratios.min():,.0f})")
        print(f"| {verb} |", " | ".join(cells), "|")
    print(f"\n{sum(row.theirs >= 2 * row.ours for row in raced)} of {len(raced)} jobs are at least twice their peer.")


def scaling(verbs, families, interfaces):
    """Memory is the peak of what Python, NumPy and the kernels take. torch's own is not traced."""

    def cost(verb, case):
        (call := our_jobs(case)[verb]())()
        tracemalloc.start()
        call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return best_times({"ours": call}, rounds=3, budget=0.4)["ours"], peak

    print("| verb | model | interface | states | data | form | ms | ten times as long | MB | ten times as long |")
    print("|---" * 10 + "|")
    for family, interface, shape in SCALED:
        if family in families and interface in interfaces:
            cases = [Case(family, interface, 3, shape, "array", times) for times in (1, 10)]
            for verb in verbs:
                if (
                    has_closed_form(cases[0])
                    if verb.startswith("fit")
                    else verb != "sample_posterior" or family in FAMILIES
                ):
                    (time, peak), (later, higher) = (cost(verb, case) for case in cases)
                    cells = f"{1e3 * time:.3g} | x{later / time:.1f} | {peak / 1e6:.3g} | x{higher / peak:.1f}"
                    print(f"| {verb} | {cases[0]} | {cells} |", flush=True)


def main():
    verbs = list(our_jobs(Case("Normal", "HMM", 3, "ten", "array")))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--verbs", nargs="+", choices=verbs, default=verbs, metavar="VERB")
    parser.add_argument("--models", nargs="+", choices=list(models(3)), default=list(models(3)))
    parser.add_argument("--interfaces", nargs="+", default=["HMM", "program"])
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES))
    parser.add_argument("--scaling", action="store_true", help="time and memory at ten times the size, instead")
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # short chains and tiny data earn warnings that are beside the point here
    if options.scaling:
        return scaling(options.verbs, options.models, options.interfaces)
    wanted = [
        (verb, arguments)
        for verb, arguments in settings(verbs)
        if verb in options.verbs
        and arguments[0] in options.models
        and arguments[1] in options.interfaces
        and arguments[3] in options.shapes
    ]
    rows = []
    for verb, arguments in (progress := tqdm(wanted, disable=None)):
        progress.set_postfix_str(f"{verb} {arguments}")
        try:
            rows.append(measure(verb, Case(*arguments)))
        except Exception as error:
            error.add_note(f"In {verb} of {arguments}.")
            raise
    report(rows)


if __name__ == "__main__":
    main()
