"""NUTS by nutpie: arrays in, arrays out. `from_pyfunc` is only semi-public, so nothing else touches it."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ppl_hmm.engine.limits import check_size
from ppl_hmm.kernels.threads import THREADS
from ppl_hmm.progress import progress_bar

Floats = NDArray[np.float64]
Density = Callable[[Floats], tuple[float, Floats]]

_NUTPIE_NAMES = {
    "diverging": "diverging",
    "energy": "energy",
    "tree_depth": "depth",
    "lp": "logp",
    "step_size": "step_size",
    "n_steps": "n_steps",
    "acceptance_rate": "mean_tree_accept",
}
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class NutsResult:
    draws: Floats  # (chains, draws, dimension)
    stats: dict[str, NDArray[Any]]  # each (chains, draws), under ArviZ's names

    @classmethod
    def joined(cls, parts: "list[NutsResult]") -> "NutsResult":
        stats = {name: np.concatenate([part.stats[name] for part in parts]) for name in _NUTPIE_NAMES}
        return cls(np.concatenate([part.draws for part in parts]), stats)


def sample_nuts(
    new_density: Callable[[], Density],
    starts: ArrayLike,
    *,
    draws: int,
    warmup: int = 400,
    seed: int | None = None,
    target_accept: float = 0.8,
    max_depth: int = 10,
    adaptation: Literal["low_rank", "diag"] = "low_rank",
    is_quiet: bool = True,
    threads: int | None = None,
    first_chain: int = 0,
) -> NutsResult:
    """Run one chain from each row of `starts` (chains, dimension), with a low-rank or diagonal mass matrix.

    `new_density` is called once for each chain, and returns its function `x -> (log density, gradient)`.
    A point where either is not finite counts as a divergence; an exception stops every chain and is raised here.
    Up to `threads` chains run at once (by default, one for each core): pass 1 for a density that is not
    thread-safe. The draws depend on `seed`, and not on `threads`.
    To run a seed's chains in several calls, give each call the number of its `first_chain`.
    """
    starts = np.array(starts, dtype=np.float64)
    if starts.ndim != 2 or not starts.size:
        raise ValueError(f"starts: expected shape (chains, dimension), neither of them 0, got {starts.shape}.")
    if draws < 1 or warmup < 1 or max_depth < 1:
        raise ValueError(f"draws, warmup and max_depth: expected at least 1, got {draws}, {warmup} and {max_depth}.")
    if not 0 < target_accept < 1:
        raise ValueError(f"target_accept: expected a probability strictly between 0 and 1, got {target_accept}.")
    # Each point is held twice, beside an array's header and nutpie's statistics.
    check_size("The record of every NUTS draw", (len(starts), warmup + draws, 2 * starts.shape[1] + 40))
    stop = threading.Event()
    chains = [_Chain(number, new_density(), start, warmup + draws, stop) for number, start in enumerate(starts)]
    seeds = np.random.SeedSequence(seed).generate_state(first_chain + len(chains), np.uint64)[first_chain:].tolist()
    settings: dict[str, Any] = {"draws": draws, "tune": warmup, "target_accept": target_accept, "maxdepth": max_depth}
    settings |= {"adaptation": adaptation}
    bar = progress_bar("NUTS", "draw", total=len(chains) * (warmup + draws), is_quiet=is_quiet)
    # One sampler for each chain: nutpie does not say which chain is asking for a start or a density.
    submitted = threading.Event()  # The pool cannot join a thread whose start was interrupted, so none works yet.
    with bar, ThreadPoolExecutor(threads or THREADS, "nuts", submitted.wait) as pool:
        try:
            futures = [pool.submit(chain.run, chain_seed, settings) for chain, chain_seed in zip(chains, seeds)]
            submitted.set()
            while not stop.is_set() and wait(futures, _POLL_SECONDS).not_done:
                bar.update(sum(len(chain.positions) for chain in chains) - bar.n)
        finally:
            stop.set()  # After Ctrl-C, this is what lets the pool close.
            submitted.set()
        for chain in chains:
            if chain.error is not None:
                raise chain.error
        bar.update(bar.total - bar.n)
    stats = {name: np.stack([chain.stats[name][warmup:] for chain in chains]) for name in _NUTPIE_NAMES}
    return NutsResult(np.array([chain.positions[warmup:] for chain in chains]), stats)


class _ThreadState(threading.local):
    """Keeps Python's record of the calling thread alive between callbacks.

    nutpie calls from threads of its own, for which Python otherwise builds and destroys that record at
    every leapfrog step. That costs twice as much as the rest of the step.
    """

    token: int | None = None

    def hold(self, wanted: bool) -> None:
        if wanted and self.token is None:
            self.token = ctypes.pythonapi.PyGILState_Ensure()
        elif not wanted and self.token is not None:
            token, self.token = self.token, None
            ctypes.pythonapi.PyGILState_Release(token)


class _Chain:
    def __init__(self, number: int, density: Density, start: Floats, length: int, stop: threading.Event):
        value, gradient = density(start.copy())
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            raise ValueError(
                f"starts[{number}]: expected a finite log density and gradient, got {value} and {gradient}. "
                "Start each chain where the data are possible."
            )
        self.density, self.start, self.length, self.stop = density, start, length, stop
        self.thread_state = _ThreadState()
        self.positions: list[Floats] = []
        self.stats: dict[str, NDArray[Any]] = {}
        self.error: BaseException | None = None

    def run(self, seed: int, settings: dict[str, Any]) -> None:
        try:
            if not self.stop.is_set():
                self._sample(seed, settings)
        except BaseException as error:
            self._fail(error)

    def _sample(self, seed: int, settings: dict[str, Any]) -> None:
        import nutpie
        from nutpie.compiled_pyfunc import from_pyfunc

        model = from_pyfunc(
            len(self.start),
            lambda: self._evaluate,
            lambda *_: self._keep,
            [],
            [],
            [],
            make_initial_point_fn=lambda _: self.start.copy(),
        )
        sampler = nutpie.sample(
            model,
            chains=1,
            cores=1,
            seed=seed,
            progress_bar=False,
            return_raw_trace=True,
            blocking=False,
            **settings,
        )
        while not self.stop.is_set():
            try:
                _, (table,) = sampler.wait(timeout=_POLL_SECONDS).get_arrow_trace()
            except TimeoutError:
                continue
            self.stats = {ours: table.column(theirs).to_numpy() for ours, theirs in _NUTPIE_NAMES.items()}
            return
        sampler.cancel()

    def _evaluate(self, x: Floats) -> tuple[float, Floats]:
        try:
            if not self.stop.is_set():
                value, gradient = self.density(x)
                if not self.positions and np.array_equal(x, self.start):
                    # nutpie scales by the first gradient, and rejects a start where any of it is zero.
                    gradient = np.where(gradient == 0, 1.0, gradient)
                return float(value), np.ascontiguousarray(gradient, np.float64)
        except BaseException as error:  # Inside nutpie it would become a panic, and lose its traceback.
            self._fail(error)
        return -np.inf, np.ones_like(x)

    def _keep(self, x: Floats) -> dict[str, Floats]:
        """nutpie's hook for expanding a draw. Keeping it here saves a conversion, and counts the progress."""
        self.positions.append(x.copy())
        self.thread_state.hold(len(self.positions) < self.length and not self.stop.is_set())
        return {}

    def _fail(self, error: BaseException) -> None:
        if self.error is None and not self.stop.is_set():
            self.error = error
        self.stop.set()
