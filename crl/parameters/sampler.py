"""Random batches of whole recordings, all of one shape."""

from dataclasses import replace

import torch

from crl.parameters.transitions import Transitions, positions


class Sampler:
    """Draws about `steps` steps: at most `most` distinct ones from each of several recordings.

    Every recording is drawn equally often. A batch has a fixed slot for each, which a shorter recording fills
    up with padding. Each slot draws from its own quantile of the lengths, so that all the padding together is
    less than `most` steps.
    """

    def __init__(self, source: Transitions, steps: int, most: int = 128) -> None:
        self._source, self._most = source, most
        lengths, self._by_length = source.counts.clamp(max=most).sort(stable=True)
        self._is_ragged = bool(lengths[0] < lengths[-1])
        slots = max(2, round(steps / lengths.float().mean().item()))
        # In units of 1 / slots of a recording, so that a recording can be shared between two quantiles.
        self._quantiles = torch.arange(slots) * len(lengths)
        self._room = lengths[(self._quantiles + len(lengths) - 1) // slots]
        self._slot, self._position = positions(self._room)

    def draw(self) -> Transitions:
        source, slots = self._source, len(self._room)
        recordings = torch.randint(source.n_recordings, (slots,))
        if self._is_ragged:
            recordings = self._by_length[(self._quantiles + recordings) // slots]
        batch = source.rows(source.spread(recordings, self._slot, self._position, self._most), self._room)
        if not self._is_ragged:
            return batch
        return replace(batch, present=self._position < source.counts[recordings][self._slot])
