"""A bound chain's emission, whether an HMM's family or a program's distribution, and what it saw."""

from typing import Any

import numpy as np
import torch

from ppl_hmm.chain.declaration import Declaration, as_numpy
from ppl_hmm.chain.running import support_of
from ppl_hmm.data.symbols import Alphabet
from ppl_hmm.model.part import Part, Tensors
from ppl_hmm.model.tables import emission_values
from ppl_hmm.queries.bound import Bound, Packed
from ppl_hmm.queries.structured import Setting

MOST_AT_ONCE = 2**22


def numbers_of(bound: Bound) -> np.ndarray:
    """The observations (steps, ...) as the emission scores them, with NaN where they are missing or conditioned on."""
    if isinstance(origin := bound.origin, Packed):
        return origin.model.emission.numbers(origin.evidence.observations)
    assert origin is not None
    return origin.layout.numbers if isinstance(origin, Setting) else as_numpy(origin.observed.values)


def is_seen(bound: Bound) -> np.ndarray:
    numbers = numbers_of(bound)
    return ~np.isnan(numbers.reshape(len(numbers), -1)).all(1)


def family_of(bound: Bound) -> tuple[Part, Tensors]:
    """An HMM's emission, and its arguments (1 or steps, K, ...)."""
    if isinstance(origin := bound.origin, Setting):
        return origin.model.emission, emission_values(origin.model, origin.sites, origin.layout.emitting)
    assert isinstance(origin, Packed)
    family, values = origin.model.emission, origin.model.unpack(origin.theta)
    return family, {name: torch.tensor(values[name])[None] for name in family.parameters}


def _innermost(part: Any) -> Any:
    return _innermost(part.family) if "family" in vars(part) else part


def part_at(emission: Any, column: int) -> Any:
    """The part of an HMM's emission that one column belongs to."""
    streams = vars(_innermost(emission)).get("streams")
    return list(streams.values())[column] if streams else emission


def symbols_in(part: Any) -> Alphabet | None:
    return vars(_innermost(part)).get("symbols")


def emission_of(bound: Bound) -> Part | None:
    """An HMM's, with its symbols and columns; a program has none."""
    return bound.origin.model.emission if isinstance(bound.origin, Packed | Setting) else None


def is_discrete(bound: Bound, column: int) -> bool:
    if isinstance(bound.origin, Declaration):
        return support_of(bound.origin.emission).is_discrete
    return part_at(emission_of(bound), column).is_discrete


def holds_angles(part: Part) -> bool:
    return any(argument.support == "angle" for argument in part.arguments(("state",)).values())


def is_angle(bound: Bound, column: int) -> bool:
    if not isinstance(bound.origin, Declaration):
        return holds_angles(part_at(emission_of(bound), column))
    inner: Any = bound.origin.emission
    while wrapped := getattr(inner, "base_dist", None) or getattr(inner, "component_distribution", None):
        if isinstance(inner, torch.distributions.TransformedDistribution):
            return False
        inner = wrapped
    return isinstance(inner, torch.distributions.VonMises)


def names_in(emission: Part | None) -> tuple[Any, ...]:
    """The columns that it observes, in its own order, if it knows them by name."""
    own = vars(_innermost(emission)) if emission else {}
    names = tuple(own.get("streams") or own.get("columns") or ())
    return () if names == tuple(range(len(names))) else names


def columns_of(bound: Bound) -> tuple[Any, ...] | None:
    """The names of `numbers_of`'s columns. The model's order may differ from the data's."""
    return names_in(emission_of(bound)) or bound.steps.columns


def emission_changes(declaration: Declaration) -> bool:
    return declaration.emission.batch_shape[-2:-1] not in ((), (1,))


def changes_by_step(bound: Bound) -> bool:
    """Whether a program's moves or emissions do."""
    assert isinstance(bound.origin, Declaration)
    return emission_changes(bound.origin) or bound.origin.A.shape[-3:-2] not in ((), (1,))
