"""How a stream turns what arrives into moves and scores, for each kind of model."""

from typing import Any

from ppl_hmm.model.hmm import HMM, Params
from ppl_hmm.model.structured import StructuredHMM
from ppl_hmm.queries.binding import Model, simplest
from ppl_hmm.queries.params import Draws
from ppl_hmm.workflow.future import fixed_at_first
from ppl_hmm.workflow.sources.plain import OfPlain
from ppl_hmm.workflow.sources.program import OfProgram
from ppl_hmm.workflow.sources.structured import OfStructured


def source_for(model: Model, values: Params | Draws, columns: Any, chain: str | None) -> Any:
    if not isinstance(model, HMM):
        return OfProgram(model, values, chain)
    model, values = simplest(fixed_at_first(model, values), values, None)
    return (OfStructured if isinstance(model, StructuredHMM) else OfPlain)(model, values, columns)
