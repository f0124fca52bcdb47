"""Why a function cannot be compiled, and which line of the user's code is responsible."""

import inspect
import linecache
import sys

_LIBRARIES = {"numpy", "opt_einsum", "pandas", "ppl_hmm", "pyro", "scipy", "torch", *sys.stdlib_module_names}


class CannotCompile(Exception):
    """The function must run eagerly.

    `filename`, `lineno` and `source` give the innermost frame of the user's own code. They are None
    where no line can be blamed, as when the compiled result fails its check.
    """

    def __init__(self, reason: str, filename: str | None = None, lineno: int | None = None, source: str | None = None):
        super().__init__(reason, filename, lineno, source)
        self.reason, self.filename, self.lineno, self.source = reason, filename, lineno, source

    def __str__(self) -> str:
        if self.filename is None:
            return self.reason
        return f'{self.reason}\n  File "{self.filename}", line {self.lineno}\n    {self.source}'


def blame_user(reason: str, entry: object) -> CannotCompile:
    """A refusal at the innermost frame of the user's code, looking no further out than the code object `entry`."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not entry:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            filename = frame.f_code.co_filename
            source = linecache.getline(filename, frame.f_lineno, frame.f_globals).strip()
            return CannotCompile(reason, filename, frame.f_lineno, source)
        frame = frame.f_back
    return CannotCompile(reason)
