"""A traced torch function -> a compiled density and gradient. Nothing here knows about models."""

from ppl_hmm.tape.compiled_density import CompiledDensity, compile_density
from ppl_hmm.tape.foreign import FOREIGN_SIGNATURE, Foreign
from ppl_hmm.tape.refusal import CannotCompile
from ppl_hmm.tape.tracing import Tracer

__all__ = ["FOREIGN_SIGNATURE", "CannotCompile", "CompiledDensity", "Foreign", "Tracer", "compile_density"]
