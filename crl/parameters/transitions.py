"""Trajectories as a flat table of steps, in the networks' units."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from crl.storage.encoding import Tree

_STEPS_PER_CHUNK = 8192


class Sizes(NamedTuple):
    tokens: int
    features: int  # of one token in one frame
    lag: int
    inputs: int
    params: int

    @property
    def outputs(self) -> int:
        return self.tokens * self.features

    @property
    def known(self) -> int:
        """The numbers that a step reads, besides the parameters."""
        return (self.outputs + self.inputs) * self.lag

    def to_tree(self) -> Tree:
        return {
            "tokens": self.tokens,
            "features": self.features,
            "lag": self.lag,
            "inputs": self.inputs,
            "params": self.params,
        }

    @classmethod
    def from_tree(cls, tree: Tree) -> "Sizes":
        return cls(tree["tokens"], tree["features"], tree["lag"], tree["inputs"], tree["params"])


@dataclass(frozen=True, eq=False)
class Transitions:
    """Steps, sorted by the recording that they come from. A recording has one set of parameters."""

    states: Tensor  # [step, token, lag * feature]
    inputs: Tensor  # [step, input, lag]
    targets: Tensor  # [step, token, feature]
    counts: Tensor  # [recording]: how many steps each has
    present: Tensor | None = None  # bool [step], in a padded batch. Padding must count for nothing.

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def n_recordings(self) -> int:
        return len(self.counts)

    @cached_property
    def recording(self) -> Tensor:
        """[step]: the recording of each step."""
        return torch.repeat_interleave(self.counts, output_size=len(self))

    @cached_property
    def starts(self) -> Tensor:
        return self.counts.cumsum(0) - self.counts

    def mean_by_recording(self, values: Tensor) -> Tensor:
        """From [step, column] to [recording, column]. Padding must hold zeros."""
        counts = self.counts
        if self.present is not None:
            counts = torch.zeros_like(counts).index_add(0, self.recording, self.present.long())
        sums = values.new_zeros(self.n_recordings, values.shape[1]).index_add(0, self.recording, values)
        return sums / counts[:, None]

    def max_by_recording(self, values: Tensor) -> Tensor:
        """From [step, ...] to [recording, ...]. Padding repeats its recording's steps, and does no harm."""
        return torch.segment_reduce(values, "max", lengths=self.counts, unsafe=True)

    def rows(self, index: Tensor, counts: Tensor | None = None) -> "Transitions":
        """Those steps. Without `counts`, each is a recording of its own."""
        counts = torch.ones_like(index) if counts is None else counts
        return Transitions(self.states[index], self.inputs[index], self.targets[index], counts)

    def select(self, recordings: Tensor) -> "Transitions":
        counts = self.counts[recordings]
        owner, position = positions(counts)
        return self.rows(self.starts[recordings][owner] + position, counts)

    def thin(self, recordings: Tensor, most: int) -> "Transitions":
        """At most `most` distinct steps of each of `recordings`, evenly spread from a random start."""
        counts = self.counts[recordings].clamp(max=most)
        return self.rows(self.spread(recordings, *positions(counts), most), counts)

    def spread(self, recordings: Tensor, owner: Tensor, position: Tensor, most: int) -> Tensor:
        """The rows that `thin` takes, each given by its place in `recordings` and its position there."""
        recording = recordings[owner]
        lengths = self.counts[recording]
        offset = torch.randint(2**31, recordings.shape)[owner] + position * lengths // lengths.clamp(max=most)
        return self.starts[recording] + offset % lengths

    def random_rows(self, count: int) -> Tensor:
        """Drawn with replacement, and never padding."""
        if self.present is None:
            return torch.randint(len(self), (count,))
        ranks = self.present.cumsum(0)
        return torch.searchsorted(ranks, torch.randint(2**31, (count,)) % ranks[-1], right=True)

    def halves(self) -> tuple["Transitions", "Transitions"]:
        """The earlier and the later steps of every recording."""
        owner, position = positions(self.counts)
        early = position < self.counts[owner] // 2
        first = self.rows(early.nonzero()[:, 0], self.counts // 2)
        return first, self.rows((~early).nonzero()[:, 0], self.counts - first.counts)

    def chunks(self) -> Iterator["Transitions"]:
        """Whole recordings, a few thousand steps at a time."""
        sizes = (self.starts // _STEPS_PER_CHUNK).unique_consecutive(return_counts=True)[1]
        return map(self.select, torch.arange(self.n_recordings).split(sizes.tolist()))


def positions(counts: Tensor) -> tuple[Tensor, Tensor]:
    """For runs of these lengths, each element's run and its place in it."""
    owner = torch.repeat_interleave(counts)
    return owner, torch.arange(len(owner)) - (counts.cumsum(0) - counts)[owner]
