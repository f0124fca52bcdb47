"""HMM: a ready Pyro program."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch

from ppl_hmm.chain.observed import from_steps
from ppl_hmm.chain.sites import hidden_chain
from ppl_hmm.chain.tabled import Emits, declare_tables
from ppl_hmm.data.sequences import Data, read
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import Alphabet
from ppl_hmm.kernels.learning import Evidence
from ppl_hmm.kernels.moves import MOST_STATES, SAME_MATRIX, lanes_for
from ppl_hmm.kernels.sweeps import NO_LABELS
from ppl_hmm.model.categorical import Categorical
from ppl_hmm.model.display import model_as_html
from ppl_hmm.model.family import Family, Observations, Values
from ppl_hmm.model.parameters import Immutable, Parameter
from ppl_hmm.model.part import check_part
from ppl_hmm.model.priors import Added, Use, default_dirichlet, dirichlet_counts
from ppl_hmm.model.values import is_plain, read_parameter


@dataclass(frozen=True, init=False, eq=False, repr=False)
class HMM(Immutable):
    """A hidden Markov model. `states` is a count or a list of names.

    `pi` (K,) is the distribution of the state that emits the first observation, and `A[i, j]` the chance of a move
    from i to j. Each parameter, here or in the emission, is a value (fixed), a Pyro distribution (its prior) or left
    out (a default prior). Called on data, the model is a Pyro program.

    `pi="stationary"` starts in the long-run distribution. With `durations`, a family of counts, a stay lasts one step
    plus a draw from it, and `A` holds the moves made when a stay ends.

    >>> print(HMM(["rain", "sun"], pi=[0.6, 0.4], emission=Categorical(symbols=["walk", "shop"])))
    HMM with states ['rain', 'sun']
      pi = [0.6, 0.4]
      A ~ Dirichlet(concentration=0.5)
      Categorical emission
        B ~ Dirichlet(concentration=0.5)
        symbols = ['walk', 'shop']
    """

    states: Alphabet
    emission: Family
    _pi: Parameter
    _A: Parameter
    column: str | None  # the name of the lone column that it was learned on
    timing: tuple[str, str] | None  # the column that gave those data's times, and their `gaps` or "even"

    def __init__(
        self, states: int | Iterable[Any], pi: Any = None, A: Any = None, emission: Any = None, *, durations: Any = None
    ) -> None:
        names = None if isinstance(states, int | np.integer) else Alphabet.declared("states", states)
        count: Any = states if names is None else len(names)
        if not 0 < count <= MOST_STATES:
            raise ValueError(f"states: expected from 1 to {MOST_STATES}, got {count}.")
        emission = Categorical() if emission is None else check_part("emission", emission)
        pi = pi if isinstance(pi, str) else Parameter("pi", "simplex", ("state",)).given(pi)
        A = Parameter("A", "simplex", ("state", "to_state")).given(A)
        self._set(states=names or Alphabet(range(count)), column=None, timing=None)
        if durations is None and not isinstance(pi, str) and pi.is_plain and A.is_plain and emission.is_plain:
            self._assemble(pi, A, emission)
        else:
            from ppl_hmm.model.structured import StructuredHMM

            # Only now is it known that the kernels cannot read the parameters themselves.
            object.__setattr__(self, "__class__", StructuredHMM)
            StructuredHMM._build(self, pi, A, emission, durations)  # type: ignore[arg-type]

    def _assemble(self, pi: Parameter, A: Parameter, emission: Family) -> Self:
        count = len(self.states)
        if pi.axes or A.axes or any(parameter.axes for parameter in emission.parameters.values()):
            names = list(self.states)
            pi, A = (p.in_order_of({"state": names, "to_state": names}) for p in (pi, A))
            if emission.shapes(count):
                coords = {"state": names, **emission.coords()}
                emission = emission.with_parameters(*[p.in_order_of(coords) for p in emission.parameters.values()])
        steps = A.values.shape[:-2] if A.values is not None and A.is_fixed else ()
        pi, A = pi.shaped((count,)), A.shaped((*steps, count, count))
        if shapes := emission.shapes(count):
            for name, parameter in emission.parameters.items():
                if (shaped := parameter.shaped(shapes[name])) is not parameter:
                    emission = emission.with_parameters(shaped)
        return self._set(_pi=pi, _A=A, emission=emission)

    def _with_emission(self, emission: Family) -> Self:
        return self if emission is self.emission else self._with()._assemble(self._pi, self._A, emission)

    @property
    def pi(self) -> Any:
        """The fixed values, else the prior, else None."""
        return self._pi.prior if self._pi.values is None else self._pi.values

    @property
    def A(self) -> Any:
        return self._A.prior if self._A.values is None else self._A.values

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        return {"pi": self._pi, "A": self._A, **self.emission.parameters}

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        count = len(self.states)
        if (shapes := self.emission.shapes(count)) is None:
            raise ValueError("emission: its symbols or dimensions come from the data. Use model.resolve(data).")
        return {"pi": (count,), "A": (count, count), **shapes}

    @property
    def has_shapes(self) -> bool:
        """Whether its symbols, columns and terms are known without data."""
        try:
            return bool(self.shapes)
        except ValueError:
            return False

    @property
    def moves_by_step(self) -> bool:
        return self._A.values is not None and self._A.values.ndim > 2

    def families(self) -> dict[str, str]:
        """Their titles by role, which a posterior records."""
        return {"emission": self.emission.title()}

    def coords(self) -> dict[str, list[Any]]:
        """The names along each of the parameters' dimensions."""
        return {"state": list(self.states), "to_state": list(self.states), **self.emission.coords(), **self._observed}

    @property
    def _observed(self) -> dict[str, list[Any]]:
        names = {"observed": self.column and [self.column], "timing": self.timing}
        return {key: list(own) for key, own in names.items() if own}

    def _named(self, names: Any, timing: Any) -> Self:
        name = names[0] if names and not self.emission.event_dim else None
        model = self._with(column=name) if isinstance(name, str) and name != self.column else self
        return model._with(timing=tuple(timing)) if timing and tuple(timing) != self.timing else model

    def _named_by(self, steps: Steps) -> Self:
        timing = isinstance(steps.time_column, str) and (steps.time_column, steps.gaps or "even")
        return self._named(steps.columns, timing)

    def resolve(self, data: Data) -> Self:
        """This model with its default priors and its symbols filled in from the data."""
        steps = read(data, self.emission.event_dim)
        model = self.adapted(steps)
        return model.with_default_priors(model.emission.observe(steps))

    def adapted(self, steps: Steps | None) -> Self:
        model = self._with_emission(self.emission.adapted(steps))
        return model if steps is None else model._named_by(steps)

    def with_default_priors(self, observations: Observations | None) -> Self:
        """Fill in the priors that are lacking. Without observations, only those that do not depend on them."""
        count, emission = len(self.states), self.emission
        pi, A = (p._replace(prior=default_dirichlet(count)) if p.lacks_prior else p for p in (self._pi, self._A))
        lacking = [parameter for parameter in emission.parameters.values() if parameter.lacks_prior]
        if lacking and (observations is not None or getattr(emission, "symbols", None)):
            priors = emission.default_priors(observations, count)
            emission = emission.with_parameters(*[p._replace(prior=priors[p.name]) for p in lacking])
        return self._with(_pi=pi, _A=A, emission=emission)

    def with_coords(self, coords: dict[str, list[Any]]) -> Self:
        """With the symbols or columns under which some parameters were learned."""
        if not coords:
            return self
        self._check_states(coords)
        model = self._with_emission(self.emission.with_coords(coords))
        return model._named(coords.get("observed"), coords.get("timing"))

    def _check_states(self, coords: dict[str, list[Any]]) -> None:
        if "state" in coords and list(map(str, coords["state"])) != list(map(str, self.states)):
            raise ValueError(
                f"params: they were learned for the states {coords['state']}, but this model has {self.states}."
            )

    def fixed_at(self, values: Mapping[str, Any], steps: Steps | None = None) -> Self:
        """With these parameters fixed. Symbols that it still lacks come from `steps`."""
        if not values:
            return self
        model = self.with_coords(coords) if (coords := getattr(values, "coords", None)) else self
        emission = model.emission.fixed_at({name: value for name, value in values.items() if name not in ("pi", "A")})
        pi = self._pi.given(values["pi"]) if "pi" in values else self._pi
        A = self._A.given(values["A"]) if "A" in values else self._A
        return model._with()._assemble(pi, A, emission.adapted(steps))

    def checked(self, given: "Params") -> Values:
        """The values that it would fix, with these too. Whole arrays under its own names need no new model."""
        is_whole = not given.coords and {name: is_plain(v) and v.shape for name, v in given.items()} == self.shapes
        if is_whole and type(self) is HMM:  # a structured one checks its values against each other too
            return {name: read_parameter(name, p.support, given[name])[0] for name, p in self.parameters.items()}
        return {name: p.values for name, p in self.fixed_at(given).parameters.items() if p.is_fixed}  # type: ignore[misc]

    def pack(self, values: Values) -> np.ndarray:
        """Values as the matrix (..., K, columns) that the kernels take."""
        return np.concatenate([values["pi"][..., None], values["A"], self.emission.pack(values)], -1)

    def unpack(self, theta: np.ndarray) -> Values:
        count = len(self.states)
        return {"pi": theta[..., 0], "A": theta[..., 1 : 1 + count], **self.emission.unpack(theta[..., 1 + count :])}

    def _refuse_unknowns(self) -> None:
        if unknown := [name for name, parameter in self.parameters.items() if not parameter.is_fixed]:
            raise ValueError(
                f"params: the model does not fix {', '.join(unknown)}. Pass params= as a dict of values, "
                "a result of ph.fit, or a posterior from ph.sample_posterior."
            )

    @cached_property
    def theta(self) -> np.ndarray:
        """The fixed values, packed. Where A changes by step, this holds its first matrix."""
        self._refuse_unknowns()
        values: Any = {name: parameter.values for name, parameter in self.parameters.items()}
        return self.pack(values | {"A": values["A"].reshape(-1, *self.shapes["A"])[0]})

    def chances(self, use: Use) -> list[Added]:
        """What the priors of pi and A, or else their defaults, add to their counts."""
        return [
            dirichlet_counts(p.name, p.prior, p.free(self.shapes[p.name]), use, p.values) for p in (self._pi, self._A)
        ]

    @cached_property
    def flat_chances(self) -> list[Added]:
        return self.chances("mle")

    def evidence(self, steps: Steps) -> Evidence:
        labels = NO_LABELS if steps.labels is None else self.states.states_in(steps.labels, "labels", steps.where)
        return Evidence(lanes_for(len(self.states)), self.emission.observe(steps), labels)

    def __call__(self, data: Data = None, *, lengths: Any = None) -> Any:
        """Run as a Pyro program: sample each unknown, then the chain "z". Without data, draw `lengths` steps."""
        steps = None if data is None else read(data, self.emission.event_dim, lengths)
        model = self.adapted(steps)
        observations = None if steps is None else model.emission.observe(steps)
        values = model.with_default_priors(observations).sample_parameters()
        pi, A, emission = values.pop("pi"), values.pop("A"), model.emission.distribution(**values)
        if steps is None:
            return hidden_chain("z", pi, A, emission, lengths=lengths)
        observed = from_steps(torch.tensor(numbers := model.emission.numbers(observations)), steps, self.states)
        if getattr(observations, "partial", None) and A.dim() == 2:  # no torch distribution scores part of a value
            score, draw = partial(model.emission.scores, values, depth=1), lambda rows: emission.sample((rows,))
            emits = Emits(len(pi), emission.event_shape, lambda rows: score(rows.numpy()), draw)
            declare_tables("z", pi[None], A[None], SAME_MATRIX, score(numbers), None, emits, observed)
        else:
            hidden_chain("z", pi, A, emission, obs=observed)
        return data

    def sample_parameters(self) -> dict[str, torch.Tensor]:
        if lacking := [name for name, parameter in self.parameters.items() if parameter.lacks_prior]:
            raise ValueError(
                f"{', '.join(lacking)}: the default prior depends on data, and there are none. "
                "Give a value or a prior, or use model.resolve(data)."
            )
        return {name: parameter.sample(self.shapes[name]) for name, parameter in self.parameters.items()}

    def _repr_html_(self) -> str:
        return model_as_html(self)

    def __repr__(self) -> str:
        model = self.with_default_priors(None)
        lines = [f"HMM with states {self.states}", model._pi, model._A, f"{type(self.emission).__name__} emission"]
        return "\n  ".join(map(str, lines)) + "".join(f"\n    {line}" for line in model.emission.describe())


class Params(dict[str, Any]):
    """Values by name, which remember the symbols that their columns stand for."""

    def __init__(self, values: Mapping[str, Any] = {}, coords: dict[str, list[Any]] | None = None) -> None:
        super().__init__(values)
        self.coords = coords or {}

    def copy(self) -> "Params":
        return Params(self, self.coords)

    def __or__(self, changes: Mapping[str, Any]) -> "Params":  # type: ignore[override]
        return Params({**self, **changes}, self.coords)
