"""Learning problems drawn at random, each with the parameters that made its data."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import ppl_hmm as ph


class Problem(NamedTuple):
    family: str
    chain: str
    quirks: tuple[str, ...]
    model: ph.HMM
    data: ph.Sequences
    truth: dict[str, np.ndarray]
    values: np.ndarray  # the observations, as the peers take them
    lengths: list[int]
    path: np.ndarray

    def __str__(self) -> str:
        size = f"{len(self.lengths)} x {self.lengths[0]}"
        return f"{len(self.model.states)} {self.family}, {self.chain}, {size} {' '.join(self.quirks)}"


def _transitions(chain: str, states: int, length: int, rng: np.random.Generator) -> np.ndarray:
    eye = np.eye(states)
    if chain == "cyclic":
        stay = rng.uniform(0.3, 0.9, (states, 1))
        return stay * eye + (1 - stay) * np.roll(eye, 1, 1)
    if chain == "left-to-right":
        leave = np.minimum(states / length * rng.uniform(1.2, 2, (states, 1)), 0.5)
        return np.vstack([((1 - leave) * eye + leave * np.eye(states, k=1))[:-1], eye[-1]])
    exits = rng.dirichlet(np.full(states, 2.0), states) * (1 - eye)
    stay = rng.uniform(*((0.1, 0.6) if chain == "restless" else (0.85, 0.99)), (states, 1))
    A = stay * eye + (1 - stay) * exits / exits.sum(1, keepdims=True)
    if chain == "rare":
        A[:-1, -1] *= 0.1
    return A / A.sum(1, keepdims=True)


def _levels(states: int, rng: np.random.Generator) -> np.ndarray:
    return rng.permutation(np.cumsum(rng.uniform(1.5, 5, states)))


def _emission(family: str, states: int, rng: np.random.Generator) -> tuple[Any, dict[str, np.ndarray]]:
    scale = rng.uniform(0.5, 1.3, states)
    if family == "symbols":
        symbols = int(rng.integers(states + 2, 2 * states + 8))
        return ph.Categorical(symbols=range(symbols)), {"B": rng.dirichlet(np.full(symbols, 0.3), states)}
    if family == "Poisson":
        return ph.Poisson(), {"rate": (_levels(states, rng) / 2) ** 2}
    if family == "Normal":
        return ph.Normal(), {"loc": _levels(states, rng), "scale": scale}
    if family == "scales apart":
        scale = 10 ** rng.permutation(np.linspace(-2, 1, states))
        return ph.Normal(), {"loc": _levels(states, rng), "scale": scale}
    if family == "Gamma":
        mean = np.exp(_levels(states, rng) / 4)
        return ph.Gamma(), {"mean": mean, "sd": mean * scale / 3}
    if family == "multivariate":
        roots = rng.normal(0, 0.4, (states, size := int(rng.integers(2, 6)), size))
        covariance = roots @ roots.mT + 0.3 * np.eye(size)
        return ph.MultivariateNormal(), {"loc": rng.normal(0, 2, (states, size)), "covariance": covariance}
    if family == "regression":
        return ph.Normal(ph.Formula("x")), {"loc_coef": rng.normal(0, 2.5, (states, 2)), "scale": scale / 2}
    slopes = rng.uniform(-0.6, 0.9, states)
    coefficients = np.column_stack([_levels(states, rng) * (1 - slopes), slopes])
    return ph.Normal(ph.Formula("lag(y)")), {"loc_coef": coefficients, "scale": scale}


FAMILIES = ["symbols", "Poisson", "Normal", "scales apart", "Gamma", "multivariate", "regression", "autoregression"]
CHAINS = ["sticky", "sticky", "restless", "cyclic", "left-to-right", "rare"]


def problem(seed: int) -> Problem:
    rng = np.random.default_rng(seed)
    family, chain = FAMILIES[seed % len(FAMILIES)], str(rng.choice(CHAINS))
    states = int(np.exp(rng.uniform(np.log(2), np.log(26))))
    steps = int(rng.uniform(250, 700) * states)
    is_short = chain == "left-to-right" or rng.random() < 0.3
    length = int(rng.integers(20, 60)) + 5 * states * (chain == "left-to-right") if is_short else steps
    lengths = [length] * max(steps // length, 1)
    emission, truth = _emission(family, states, rng)
    pi = np.eye(states)[0] if chain == "left-to-right" else rng.dirichlet(np.full(states, 5.0))
    truth |= {"pi": pi, "A": (A := _transitions(chain, states, length, rng))}
    is_told = chain in ("left-to-right", "cyclic") and rng.random() < 0.5  # which moves are forbidden
    told = np.where(A > 0, None, 0).tolist() if is_told else None
    model = ph.HMM(states, pi if is_told and chain == "left-to-right" else None, told, emission)

    columns = [f"y{i}" for i in range(truth["loc"].shape[1])] if family == "multivariate" else ["y"]
    frame = pd.DataFrame({"id": np.repeat(np.arange(len(lengths)), length), "x": rng.normal(size=sum(lengths))})
    frame[columns] = np.nan
    drawn = ph.simulate(model, ph.Sequences(frame, by="id", columns=columns), truth, seed=seed)
    values, quirks = np.asarray(drawn.observations), ["told"] * is_told
    if family in ("Normal", "regression", "autoregression") and rng.random() < 0.3:
        values, quirks = np.round(values, 1), [*quirks, "rounded"]
    if rng.random() < 0.25:
        values, quirks = values.astype(float), [*quirks, "gaps"]
        values[rng.random(len(values)) < 0.1] = np.nan
    frame[columns] = values.reshape(len(values), -1)
    data = ph.Sequences(frame, by="id", columns=columns)
    return Problem(family, chain, tuple(quirks), model, data, truth, values, lengths, np.asarray(drawn.path))


def multilevel(seed: int) -> Problem:
    """Subjects whose states' means have random effects."""
    rng = np.random.default_rng(seed)
    states, subjects, length = int(rng.integers(2, 4)), int(rng.integers(15, 50)), int(rng.integers(20, 80))
    truth = {"pi": np.full(states, 1 / states), "A": _transitions("sticky", states, length, rng)}
    truth |= {"loc_coef": np.cumsum(rng.uniform(4, 7, (states, 1)), 0), "scale": rng.uniform(0.5, 1.3, states)}
    truth |= {"loc_id_scale": rng.uniform(0.2, 1, (states, 1)), "loc_id_z": rng.normal(size=(subjects, states, 1))}
    model = ph.HMM(states, emission=ph.Normal(ph.Formula("1 + (1 | id)")))
    frame = pd.DataFrame({"id": np.char.zfill(np.arange(subjects).astype(str), 2).repeat(length), "y": np.nan})
    drawn = ph.simulate(model, ph.Sequences(frame, by="id"), truth, seed=seed)
    data, lengths = ph.Sequences(frame.assign(y=drawn.observations), by="id"), [length] * subjects
    return Problem("multilevel", "sticky", (), model, data, truth, drawn.observations, lengths, np.asarray(drawn.path))
