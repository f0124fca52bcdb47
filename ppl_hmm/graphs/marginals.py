"""What sum-product and max-product return."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl_hmm.graphs.named_tables import suggest
from ppl_hmm.graphs.network import Propagation
from ppl_hmm.graphs.picture import draw

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class BySite(dict[str, Any]):
    """A dict by variable that also answers for a whole plated site: `"x"` stacks `"x[0]"`, `"x[1]"`, ..."""

    def __init__(self, values: Mapping[str, Any], plated: Mapping[str, np.ndarray]) -> None:
        super().__init__(values)
        self._plated = plated

    def __missing__(self, site: str) -> np.ndarray:
        if site not in self._plated:
            raise KeyError(f"There is no variable {site!r}. {suggest(site, self)}")
        names = self._plated[site]
        masked = [name for name in names.flat if name not in self]
        if masked:
            raise KeyError(f"{masked[0]!r} is masked out, so {site!r} has no whole value. Ask for single elements.")
        stacked = np.array([self[name] for name in names.flat])
        return stacked.reshape(names.shape + stacked.shape[1:])


class Messages(Mapping[tuple[str, str], np.ndarray]):
    """Every message by `(sender, receiver)`: first those towards the root, leaves first, then those away from it."""

    def __init__(self, run: Propagation, log: bool) -> None:
        self._run, self._log = run, log

    @cached_property
    def _numbers(self) -> dict[tuple[str, str], int]:
        names, sources = self._run.network.names, self._run.network.wiring.sources
        rank = self._run.order.argsort()
        leaves, arrives = rank[sources], rank[sources[np.arange(len(sources)) ^ 1]]
        schedule = np.where(leaves > arrives, -leaves, leaves).argsort(kind="stable")
        return {(names[sources[message]], names[sources[message ^ 1]]): message for message in schedule.tolist()}

    @cached_property
    def _senders(self) -> dict[str, list[str]]:
        senders: dict[str, list[str]] = {name: [] for name in self._run.network.names}
        for sender, receiver in self:
            senders[receiver].append(sender)
        return senders

    def _separator(self, edge: tuple[str, str]) -> list[int]:
        if edge not in self._numbers:
            raise KeyError(f"There is no message {edge!r}. Ask for (sender, receiver), or for .into(receiver).")
        return list(self._run.network.separators[self._numbers[edge] // 2])

    def __getitem__(self, edge: tuple[str, str]) -> np.ndarray:
        wiring, mail = self._run.network.wiring, self._run.mail
        shape, message = wiring.sizes[self._separator(edge)], self._numbers[edge]
        values = mail.values[wiring.message_start[message] : wiring.message_start[message + 1]] + mail.offsets[message]
        with np.errstate(over="ignore"):
            return (values if self._log else np.exp(values)).reshape(shape)

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._run.mail.offsets)

    def into(self, receiver: str) -> dict[str, np.ndarray]:
        """Return the messages that one node receives, by sender."""
        if receiver not in self._senders:
            raise KeyError(f"There is no node {receiver!r}. {suggest(receiver, self._senders)}")
        return {sender: self[sender, receiver] for sender in self._senders[receiver]}

    def axes(self, sender: str, receiver: str) -> tuple[str, ...]:
        """Return the variable along each axis of a message. Only those to and from clusters have several."""
        return tuple(self._run.network.names[variable] for variable in self._separator((sender, receiver)))

    def __repr__(self) -> str:
        lines = [
            f"{sender} -> {receiver}: " + " ".join(np.array2string(self[sender, receiver], threshold=16).split())
            for (sender, receiver), _ in zip(self, range(40))
        ]
        return "\n".join(lines + [f"... and {len(self) - len(lines)} more"] * (len(self) > len(lines)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Passed(ABC):
    """What both algorithms report.

    `method` is `"tree"`, `"clusters"` or `"loopy"`. Only the last is `approximate`, and only it may fail to converge.
    """

    method: str
    approximate: bool
    converged: bool
    iterations: int
    run: Propagation = field(repr=False)

    @cached_property
    def messages(self) -> Messages:
        """The messages as products of the tables, unnormalised. Loopy ones are scaled to a largest entry of one."""
        return Messages(self.run, log=False)

    @cached_property
    def log_messages(self) -> Messages:
        """The logarithms of `messages`, which do not underflow on a long chain."""
        return Messages(self.run, log=True)

    def plot(self, ax: "Axes | None" = None, *, messages: str = "both") -> "Axes":
        """Draw the graph and its messages that go `"inward"` to the root, `"outward"` or `"both"`."""
        if messages not in ("inward", "outward", "both"):
            raise ValueError(f"messages: expected 'inward', 'outward' or 'both', got {messages!r}.")
        title = self._headline()
        if self.approximate:
            title += f" (approximate, {'converged' if self.converged else 'not converged'})"
        return draw(self.run.network, ax, self.log_messages, self.run.order, messages, title)

    @abstractmethod
    def _headline(self) -> str:
        """Return the title of the picture."""


@dataclass(frozen=True, eq=False)
class SumProduct(Passed):
    """`marginals[name]` holds a variable's (states,) probabilities; `log_evidence` is the log of the total weight."""

    marginals: dict[str, np.ndarray]
    log_evidence: float

    def _headline(self) -> str:
        return f"sum-product: log evidence {self.log_evidence:.6g}"


@dataclass(frozen=True, eq=False)
class MaxProduct(Passed):
    """`assignment[name]` is a variable's state in a best assignment; `log_prob` is that assignment's log weight."""

    assignment: dict[str, Hashable]
    log_prob: float

    def _headline(self) -> str:
        return f"max-product: log probability {self.log_prob:.6g}"
