"""The two textbook pictures of a chain: its state diagram, and the trellis of one sequence."""

import math
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy  # scipy.spatial is slow to import, and loads on first use

from ppl_hmm.chain.declaration import as_square
from ppl_hmm.data.sequences import Data
from ppl_hmm.data.symbols import Alphabet, plain
from ppl_hmm.engine.binding import Model, bind_one
from ppl_hmm.engine.params import Draws, read_params
from ppl_hmm.graphs.picture import write
from ppl_hmm.inference.chain_blocks import has_hdp
from ppl_hmm.inference.fit import Fit
from ppl_hmm.model.hmm import HMM
from ppl_hmm.model.transitions.stationary import stationary
from ppl_hmm.verbs.best_paths import trellis_of
from ppl_hmm.verbs.exact import viterbi

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_STATES, MOST_STEPS = 12, 30
INK, FAINT, MARKED, FILL = "#333333", "#c4c4c4", "#b4500a", "#dcebf7"
RADIUS = 0.42  # of a state's circle, in units of about an inch
_LABEL = np.array([0.5, 0.24])  # the room that a move's label takes
_MOST_LABELS = 24
_LEAST_START = 5e-4

type Move = tuple[int, int]


def plot_state_diagram(
    model: Model | Fit,
    data: Data = None,
    params: Any = None,
    *,
    least: float = 0.0,
    chain: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw each state with its chance to start, and an arrow for each move likelier than `least`. Returns the axes.

    `model` may be a Fit. Only a program needs `data`, to be run on. Of very many moves, the least likely are faint.
    In continuous time the arrows show rates.

    >>> import ppl_hmm as ph
    >>> ax = ph.plot_state_diagram(ph.HMM(["rain", "sun"], pi=[0.6, 0.4], A=[[0.7, 0.3], [0.4, 0.6]]))
    """
    from matplotlib.patches import Circle

    states, pi, A = _transitions(model.model if isinstance(model, Fit) else model, data, params, chain)
    used = states_in_use(model := model.resolved if isinstance(model, Fit) else model, A)
    states, pi, A = Alphabet(states[number] for number in used), pi[used], A[used][:, used]
    are_rates = isinstance(model, HMM) and model.transitions.is_continuous
    shown, widths = ("{:.3g}".format, A / (A.max() or 1)) if are_rates else (_chance, A)
    _check_readable("states", len(states), MOST_STATES)
    angles = np.pi - 2 * np.pi * np.arange(len(states)) / len(states)
    outward = np.stack([np.cos(angles), np.sin(angles)], 1)
    places = outward * max(1.15, min(0.5 * len(states), 0.3 * len(states) + 1)) * (len(states) > 1)
    margin = np.array([1.4, 1.4 if len(states) > 2 else 0.8])
    ax = _canvas(ax, places.min(0) - margin, places.max(0) + margin)
    ax.set_aspect("equal")
    ax.set_axis_off()
    scale = min(
        1.0, *np.divide(ax.bbox.size, ax.figure.dpi) / (np.ptp(places, axis=0) + 2 * margin) / 0.75
    )  # in small axes
    for place, name, prob in zip(places, map(str, states), pi):
        ax.add_patch(Circle(place, RADIUS, facecolor=FILL, edgecolor=INK, zorder=3))
        lines, can_start = textwrap.wrap(name, 10) or [name], prob >= _LEAST_START
        size = min(11, 80 / max(1, *map(len, lines)), 22 / len(lines)) * scale
        write(ax, place + np.array([0, 0.08 * can_start]), "\n".join(lines), fontsize=size, zorder=4)
        if can_start:
            write(ax, place - np.array([0, 0.17]), f"start {_chance(prob)}", fontsize=6.5 * scale, color=INK, zorder=4)
    curves = {
        (i, j): _loop(places[i], angles[i]) if i == j else _bow(places[i], places[j], 1.1 if len(states) < 8 else 0.4)
        for i, j in np.argwhere((least < A) & ~_is_negligible(A))
    }
    spots = {(i, j): places[i] + 1.16 * outward[i] for i, j in curves if i == j} | _label_spots(curves, A, places)
    for move, curve in curves.items():
        _arrow(ax, curve, (0.6 + 2 * widths[move]) * scale, INK if move in spots else FAINT)
        if move in spots:
            box = {"boxstyle": "round,pad=0.12", "color": "white"}
            write(ax, spots[move], shown(A[move]), fontsize=8 * scale, zorder=4, bbox=box)
    if faint := [A[move] for move in curves if move not in spots]:
        ax.set_title(f"Faint moves are at most {shown(max(faint))}", fontsize=9 * scale)
    return ax


def states_in_use(model: Model, A: np.ndarray) -> list[int]:
    """A StickyHDP has more states than it needs, and the chain hardly visits the rest."""
    if not has_hdp(model):
        return list(range(len(A)))
    return np.flatnonzero(stationary(A, np.ones(len(A), bool)) > 1e-3).tolist()


def _is_negligible(A: np.ndarray) -> np.ndarray:
    """A fit's zeros are seldom exact. But in a chain that rarely moves, the rare moves are all that there is to see."""
    exits = (A * (1 - np.eye(len(A)))).sum(1, keepdims=True)
    return np.maximum(1e-4 * exits, 1e-12) > A


def _chance(prob: float) -> str:
    """Short, yet what is near 1 is not taken for it."""
    if 1e-12 < 1 - prob < 5e-4:
        return f"{prob:.5f}".rstrip("0") if 1 - prob > 1e-5 else ">0.99999"
    return f"{prob:.3g}" if prob >= 0.1 else f"{prob:.2g}" if prob >= 1e-3 else f"{prob:.0e}".replace("e-0", "e-")


def _label_spots(curves: dict[Move, np.ndarray], A: np.ndarray, places: np.ndarray) -> dict[Move, np.ndarray]:
    """For the likeliest moves between states, until one's label has no room."""
    moves = sorted((move for move in curves if move[0] != move[1]), key=lambda move: -A[move])[:_MOST_LABELS]
    spots: dict[Move, np.ndarray] = {}
    for move in moves:
        others = [curves[other][::4] for other in moves if other != move]
        if (spot := _clearest(curves[move], places, others, list(spots.values()))) is None:
            break
        spots[move] = spot
    return spots


def _transitions(model: Model, data: Data, params: Any, chain: str | None) -> tuple[Alphabet, np.ndarray, np.ndarray]:
    if isinstance(model, HMM) and not isinstance(values := read_params(params), Draws):
        name = model.transitions.A.name
        model = model.fixed_at({own: values[own] for own in ("pi", name) if own in values})
        arguments = [*model.initial.arguments().values(), model.transitions.A]
        if any(argument.formula for argument in arguments):
            raise ValueError(
                f"model: its pi or {name} has a Formula, so it has no one state diagram. Use ph.plot_transitions."
            )
        is_open = model.initial.is_stationary and isinstance(model.pi, str)
        if is_open or not all(argument.is_fixed for argument in arguments):
            raise ValueError(
                f"params: a state diagram needs values for pi and {name}. Pass params= as a dict or a Fit."
            )
        states, A = model.states, np.asarray(model.transitions.A.values)
        pi = np.zeros((1, len(states))) if model.initial.is_conditional else model.pi[None]
        A = A[..., 1:, :, :].reshape(-1, len(states), len(states)) if A.ndim > 2 else A[None]
    else:
        if data is None and not isinstance(model, HMM):
            raise ValueError("data: a program shows its moves only when it is run. Pass it a few steps of data.")
        bound = bind_one("plot_state_diagram", model, data, params, chain)
        transitions, states = bound.chain.transitions, bound.states
        used = (
            np.delete(transitions.which, bound.steps.offsets[:-1][bound.steps.lengths > 0])
            if len(transitions.which)
            else [0]
        )
        pi, A = np.exp(transitions.log_pi), as_square(transitions.A[used], transitions.targets)
    if not (len(A) and np.allclose(A, A[0]) and np.allclose(pi, pi[0])):
        raise ValueError("model: its pi or A differs between steps or sequences, so it has no one state diagram.")
    return states, pi[0], A[0]


def _loop(centre: np.ndarray, angle: float) -> np.ndarray:
    turns = angle + np.linspace(-np.pi, np.pi, 120)
    points = 0.62 * np.array([np.cos(angle), np.sin(angle)]) + 0.3 * np.stack([np.cos(turns), np.sin(turns)], 1)
    return centre + points[np.hypot(*points.T) > RADIUS]


def _bow(start: np.ndarray, end: np.ndarray, bend: float) -> np.ndarray:
    """From one circle's edge to the other's, bent to the left so that the way back lies clear of it."""
    share, along = np.linspace(0, 1, 200)[:, None], end - start
    points = start + share * along + bend * share * (1 - share) * np.array([-along[1], along[0]]) / np.hypot(*along)
    return points[(np.hypot(*(points - start).T) > RADIUS) & (np.hypot(*(points - end).T) > RADIUS)]


def _clearest(
    curve: np.ndarray, places: np.ndarray, others: list[np.ndarray], labels: list[np.ndarray]
) -> np.ndarray | None:
    """Where to write on a curve: off the states and other labels, clear of the other curves, and near its middle."""
    spots = curve[scipy.spatial.distance.cdist(curve, places).min(1) > RADIUS + 0.3]
    if labels:
        spots = spots[scipy.spatial.distance.cdist(spots / _LABEL, np.array(labels) / _LABEL, "chebyshev").min(1) > 1]
    if not len(spots):
        return None
    clearance = np.full(len(spots), 0.5)
    if others:
        clearance = np.minimum(
            clearance, scipy.spatial.distance.cdist(spots / _LABEL, np.vstack(others) / _LABEL).min(1)
        )
    return spots[np.argmax(clearance - 1e-2 * np.hypot(*(spots - curve[len(curve) // 2]).T))]


def _arrow(ax: "Axes", curve: np.ndarray, width: float, colour: str) -> None:
    neck, height = np.flatnonzero(np.hypot(*(curve - curve[-1]).T) > 0.1)[-1], 2 if colour == INK else 1
    ax.plot(*curve[: neck + 1].T, color=colour, linewidth=width, solid_capstyle="butt", zorder=height)
    head = {"arrowstyle": "-|>", "color": colour, "mutation_scale": 13 + 2 * width, "shrinkA": 0, "shrinkB": 0}
    ax.annotate("", curve[-1], curve[neck], arrowprops=head, zorder=height)


def plot_trellis(
    model: Model, data: Data, params: Any = None, *, chain: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Draw a row for each state and a column for each step of one sequence. Returns the axes.

    Each box holds its forward value, p(observations so far, state). Lines are the moves that have any chance given
    the observations so far, and the best path is marked.

    >>> import ppl_hmm as ph
    >>> coins = ph.HMM(2, [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], ph.Categorical([[0.8, 0.2], [0.2, 0.8]]))
    >>> ax = ph.plot_trellis(coins, [0, 0, 1])
    """
    from matplotlib.collections import LineCollection
    from matplotlib.patches import Rectangle

    bound = bind_one("plot_trellis", model, data, params, chain)
    count, states = len(bound.steps.values), bound.states
    if bound.space.owners is not None:
        raise ValueError("model: with durations a step depends on the age of its stay, so it has no trellis of states.")
    if bound.steps.count > 1:
        raise ValueError(f"data: a trellis shows one sequence, got {bound.steps.count}. Pass one of them.")
    _check_readable("states", len(states), MOST_STATES)
    _check_readable("steps", count, MOST_STEPS)
    best, log_alpha, trellis = viterbi(model, data, params, chain=chain), bound.messages(False), trellis_of(bound)

    ax = _canvas(ax, (-0.5, len(states) - 0.5), (count - 0.5, -0.5), np.array([1.45, 0.7]), pad=1.2)
    is_open = log_alpha[:-1, :, None] + trellis.log_A[trellis.which[1:count]] + log_alpha[1:, None] > -np.inf
    edge = 0.24  # lines meet a box at its sides, so that none passes behind another box
    lines = [[(step + edge, i), (step + 1 - edge, j)] for step, i, j in np.argwhere(is_open)]
    ax.add_collection(LineCollection(lines, colors=FAINT, linewidths=0.9, zorder=1))
    ax.plot((np.arange(count)[:, None] + [-edge, edge]).ravel(), best.path.repeat(2), color=MARKED, linewidth=2.2)
    for (step, state), value in np.ndenumerate(log_alpha):
        is_best, ink = best.path[step] == state, INK if value > -np.inf else FAINT
        fill, border, width = ("#fdeadb", MARKED, 2.2) if is_best else ("white", ink, 0.8)
        ax.add_patch(Rectangle((step - edge, state - 0.23), 2 * edge, 0.46, fc=fill, ec=border, lw=width, zorder=3))
        write(ax, (step, state), _exp(value, 4), fontsize=7.5, color=ink, zorder=4)

    ax.set_xticks(range(count), [_shown(value) for value in bound.steps.values], parse_math=False, usetex=False)
    ax.set_yticks(range(len(states)), list(map(str, states)), parse_math=False, usetex=False)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.set_title(f"Forward values, and the best path (p = {_exp(best.log_prob, 4)})", fontsize=10)
    return ax


def _exp(log: float, digits: int) -> str:
    """A number from its log, even beyond the range of a float."""
    if log == -np.inf or abs(log) < 700:
        return f"{math.exp(log):.{digits}g}"
    power, rest = divmod(log / math.log(10), 1)
    return f"{10**rest:.{digits - 2}g}e{power:+.0f}"


def _shown(value: Any) -> str:
    if np.ndim(value):
        return "\n".join(map(_shown, value))
    value = plain(value)
    if isinstance(value, float):
        return "?" if math.isnan(value) else f"{value:.4g}"
    return "?" if value is None else str(value)


def _check_readable(what: str, count: int, most: int) -> None:
    if count > most:
        raise ValueError(
            f"A picture of {count:,} {what} could not be read; the limit is {most}. Draw fewer, or print the numbers."
        )


def _canvas(ax: "Axes | None", first: Any, last: Any, inches: Any = 1.0, pad: float = 0.0) -> "Axes":
    """Axes that show from corner `first` to corner `last`. New ones get `inches` for each unit."""
    if ax is None:
        import matplotlib.pyplot as plt

        size = np.abs(np.subtract(last, first)) * inches + pad
        _, ax = plt.subplots(figsize=np.maximum(size, (4, 1.6)), layout="constrained")
    ax.set(xlim=(first[0], last[0]), ylim=(first[1], last[1]))
    return ax
