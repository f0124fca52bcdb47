"""A program's run at a block of draws, whose values cannot become Python's numbers."""

from collections.abc import Callable, Mapping
from typing import Any

from pyro.distributions.util import scale_and_mask

from ppl_hmm import _compat
from ppl_hmm.chain.capture import Run
from ppl_hmm.chain.running import exact_log_prob
from ppl_hmm.queries.binding import ProgramBinder


class _RunOfMany(Run):
    other_evidence: Any

    def observe(self, site: dict[str, Any]) -> None:
        if not site["is_given"]:
            density = scale_and_mask(exact_log_prob(site["fn"], site["value"]), site["scale"], site["mask"])
            self.other_evidence = self.other_evidence + density.sum()


def run_of_many(binder: ProgramBinder, values: Mapping[str, Any], read: Callable[[Run], Any]) -> Any:
    """`read` of the program's run, inside `in_blocks`. Pyro's checks read numbers, so only torch's stay on."""
    validates = _compat.validates_by_default()

    def program(data: Any) -> None:
        with _compat.own_validation_default(validates):
            binder.program(data)

    return _RunOfMany(values).then(program, binder.data, read, validate=False)
