"""HMM: an initial distribution, transitions and an emission, which together are a ready Pyro program."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from ppl_hmm.chain.running import untraced
from ppl_hmm.chain.tabled import to_draw
from ppl_hmm.data.covariates import Covariates
from ppl_hmm.data.sequences import Data
from ppl_hmm.data.steps import Steps
from ppl_hmm.data.symbols import Alphabet
from ppl_hmm.kernels.transitions import MOST_STATES
from ppl_hmm.model.as_program import Program
from ppl_hmm.model.display import model_as_html, model_as_text
from ppl_hmm.model.families.categorical import Categorical
from ppl_hmm.model.families.family import Family, check_family
from ppl_hmm.model.families.observed import Observed
from ppl_hmm.model.layout import Layout, lay_out, own_lag, own_reads
from ppl_hmm.model.outline import Outline, with_default_priors
from ppl_hmm.model.parameters import Parameter
from ppl_hmm.model.structure import Structure
from ppl_hmm.model.transitions.continuous_time import ContinuousTime
from ppl_hmm.model.transitions.initial import Conditional, Initial, Stationary
from ppl_hmm.model.transitions.markov import Markov
from ppl_hmm.model.transitions.semi_markov import SemiMarkov
from ppl_hmm.model.transitions.sticky_hdp import with_sized_prior


class HMM(Structure):
    """A hidden Markov model. `states` is a count or a list of names.

    `pi` (K,) is the distribution of the state that emits the first observation, and `A[i, j]` the chance of a move
    from i to j. Each parameter, here or in the emission, is a value (fixed), a Pyro distribution (its prior), `Shared`,
    a `Formula`, or left out (a default prior). Called on data, the model is a Pyro program.

    `pi="stationary"` starts in the long-run distribution, and `pi="conditional"` takes each sequence's first
    observation as given. With `durations`, a family of counts, a stay lasts one step plus a draw from it, and `A` holds
    the moves made when a stay ends. `A=ContinuousTime(Q)` is for data at any times.

    Interchangeable states are put in order of their means where those tell them apart, and else of their spreads.
    `order_by` is "mean", "spread" or a parameter with one value a state; a leading "-" reverses it.

    >>> print(HMM(["rain", "sun"], pi=[0.6, 0.4], emission=Categorical(symbols=["walk", "shop"])))
    HMM with states ['rain', 'sun']
      pi = [0.6, 0.4]
      A ~ Dirichlet(concentration=0.5)
      Categorical emission
        B ~ Dirichlet(concentration=0.5)
        symbols = ['walk', 'shop']
    """

    def __init__(
        self,
        states: int | Iterable[Any],
        pi: Any = None,
        A: Any = None,
        emission: Any = None,
        *,
        durations: Any = None,
        order_by: str | None = None,
    ) -> None:
        names = None if isinstance(states, int | np.integer) else Alphabet.declared("states", states)
        count = int(states) if isinstance(states, int | np.integer) else len(names or ())
        if not 0 < count <= MOST_STATES:
            raise ValueError(f"states: expected from 1 to {MOST_STATES}, got {count}.")
        names = names or Alphabet(range(count))
        emission = Categorical() if emission is None else check_family("emission", emission)
        emission = emission.of_states(names) if isinstance(emission, Observed) else emission
        pi, A = with_sized_prior(pi, A, count, durations)
        transitions = _transitions(A, names, durations)
        self._set(states=names, initial=_initial(pi, count), transitions=transitions, emission=emission)
        self._set(coefficients={}, codings={}, resolutions=(), column=None, timing=None, order_by=order_by)
        self._check_order()
        checked = vars(self._checked()).copy()
        vars(self).clear()
        self._set(**checked)

    def _check_order(self) -> None:
        sites = [site for site in self._sites.values() if site.dims == ("state",)]
        names = ["mean", "spread", *(site.name for site in sites), *(site.alias.name for site in sites if site.alias)]
        if self.order_by is not None and str(self.order_by).removeprefix("-") not in names:
            raise ValueError(
                f"order_by: expected one of {list(dict.fromkeys(names))}, with a leading '-' to reverse it, "
                f"got {self.order_by!r:.60}."
            )

    @property
    def pi(self) -> Any:
        """Its formula or fixed values, else its prior, else None; "conditional"; or "stationary" until it is known."""
        if self.initial.is_conditional:
            return "conditional"
        if self.initial.pi is not None:
            return self.initial.pi.as_given()
        return self.derived(self.fixed_values).get("pi", (None, ["stationary"]))[1][0]

    @property
    def A(self) -> Any:
        return self.transitions.as_given()

    @property
    def Q(self) -> Any:
        """In continuous time: its formula or its fixed values, else its prior, else None."""
        if (rates := self.moved.get("Q")) is None:
            raise AttributeError("Q: only a model with A=ContinuousTime() has rates.")
        return self.derived(self.fixed_values)["Q"][1][0] if rates.is_fixed and not rates.formula else rates.as_given()

    @property
    def durations(self) -> Any:
        return self.transitions.families().get("durations")

    def laid_out(self, steps: Steps) -> tuple[Self, Layout]:
        """This model with the symbols, codings and names that it lacks taken from the data, and those data's layout."""
        return lay_out(self.sized_by(steps).named_by(steps), steps)

    def laid_out_to_draw(self, steps: Steps, has_data: bool) -> tuple[Self, Layout]:
        """For drawing an observation at every step. Without data, the steps give only their lengths."""
        model = self.sized_by(steps if has_data else None)
        if has_data:
            return lay_out(model, steps, Covariates(steps, model.emission.columns_in(steps)), has_data)
        kinds = model.emission.column_kinds()
        names = [place if kind.name is None else kind.name for place, kind in enumerate(kinds)]
        return lay_out(
            model, steps, Covariates(steps, dict.fromkeys(names if model.emission.event_dim else [None], steps.values))
        )

    def resolved_on(self, layout: Layout) -> Self:
        layout.check_scored()
        if not any(parameter.lacks_prior for parameter in self.parameters.values()):
            return self
        return with_default_priors(self, Outline.of(layout), own_reads(self, layout.covariates))

    def resolve(self, data: Data) -> Self:
        """This model with its default priors, its symbols and its formulas' coding filled in from the data."""
        model, layout = self.laid_out(self.read(data))
        return model.resolved_on(layout)

    def __call__(self, data: Data = None, *, lengths: Any = None) -> Any:
        """Run as a Pyro program: sample each unknown, then the chain "z". Without data, draw `lengths` steps."""
        with untraced():
            if data is not None:
                model, layout = self.laid_out(self.read(data, lengths))
                program = Program(model.resolved_on(layout), layout)
            else:
                model, layout = self.laid_out_to_draw(to_draw(lengths).steps, has_data=False)
                if own_lag(model, layout.covariates):
                    raise ValueError("model: each step reads those before it, so draw from it with ph.simulate.")
                program = Program(with_default_priors(model, None), layout, is_observed=False)
        drawn = program()
        return drawn if data is None else data

    def __repr__(self) -> str:
        return model_as_text(with_default_priors(self, None))

    def _repr_html_(self) -> str:
        return model_as_html(with_default_priors(self, None))


def _transitions(A: Any, states: Alphabet, durations: Any) -> Markov:
    if isinstance(A, ContinuousTime):
        if durations is not None:
            raise ValueError("durations: in continuous time stays are exponential. For others, give a state phases.")
        return A.of_states(states)
    A = Parameter("A", "simplex", ("state", "to_state")).given(A).in_order_of({"state": states, "to_state": states})
    count = len(states)
    return Markov(_settled_if_lone(A, count), count) if durations is None else SemiMarkov(A, count, durations)


def _initial(pi: Any, count: int) -> Initial:
    if isinstance(pi, str):
        if pi not in ("stationary", "conditional"):
            raise ValueError(f'pi: expected probabilities, a prior, "stationary" or "conditional", got {pi!r}.')
        return Stationary() if pi == "stationary" else Conditional()
    if isinstance(pi, Family | Markov):
        name = "emission" if isinstance(pi, Family) else "A"
        raise TypeError(f"pi: expected probabilities or a prior, got {pi!r:.80}. Pass that by name, as {name}=...")
    if (parameter := Parameter("pi", "simplex", ("state",)).given(pi)).shared:
        raise ValueError("pi: it is one distribution over the states, so it cannot be Shared.")
    return Initial(_settled_if_lone(parameter, count))


def _settled_if_lone(parameter: Parameter, count: int) -> Parameter:
    """There is nothing to learn about where a lone state goes."""
    return parameter if count > 1 or parameter.is_fixed else parameter.given(np.ones((1,) * len(parameter.dims)))
