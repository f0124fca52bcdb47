"""Models and fits as versioned JSON. docs/saving.md describes the format, which later releases must go on reading."""

from ppl_hmm.storage.files import load, save

__all__ = ["load", "save"]
