"""Readers of recordings.

A reading has three stages, and imports run from the last to the first:

1. `files` finds the files, and `formats` turns each one's bytes into a `Table` of uninterpreted cells.
2. `keys` and `planning` give each column a role, and `subjects` checks the trials. The result is a `Plan`.
3. `trials`, `sampling` and `constants` follow the plan, and make the recordings of a `Dataset`.

`reading` runs the stages. Each counts what it leaves out in `notes`, and `summary` alone words that.
"""

from crl.io.dataset import Dataset
from crl.io.formats.acclaim import read_amc
from crl.io.formats.bvh import read_bvh
from crl.io.formats.uavdt import read_uavdt
from crl.io.reading import read
from crl.io.recording import Recording

__all__ = ["Dataset", "Recording", "read", "read_amc", "read_bvh", "read_uavdt"]
