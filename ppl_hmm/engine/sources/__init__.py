"""How a stream turns what arrives into transitions and scores."""

from typing import Any

from ppl_hmm.engine.binding import Model, kind_of
from ppl_hmm.engine.bound_hmm import BoundHMM
from ppl_hmm.engine.bound_program import BoundProgram
from ppl_hmm.engine.params import Draws
from ppl_hmm.engine.sources.hmm_source import HMMSource
from ppl_hmm.engine.sources.program_source import ProgramSource
from ppl_hmm.model.parameters import Params


def source_for(model: Model, params: Params | Draws, columns: Any, chain: str | None) -> Any:
    return {BoundHMM: HMMSource, BoundProgram: ProgramSource}[kind_of(model, chain)](model, params, columns, chain)
