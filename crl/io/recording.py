"""What every reader returns."""

from dataclasses import dataclass

from crl.validation import Floats


@dataclass(frozen=True, eq=False, repr=False)
class Recording:
    """One evenly sampled recording.

    Attributes
    ----------
    values : array, ``[time, column]``
        What a model reads.
    columns : tuple of str
    rate : float
        Frames a second.
    position : array, ``[time, axis]``, or None
        Where the body or the vehicle was, in the file's units. It is kept out of `values`.
    up : "y", "z" or None
        The vertical axis of a skeleton's file.
    """

    values: Floats
    columns: tuple[str, ...]
    rate: float
    position: Floats | None = None
    up: str | None = None

    def __repr__(self) -> str:
        return f"Recording({len(self.values)} frames of {len(self.columns)} columns, {self.rate:g} a second)"
