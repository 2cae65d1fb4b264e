"""Readers of recordings.

A reading has four stages, and imports run from the last to the first:

1. `files` finds the files, and `formats` turns each one's bytes into a `Table` of uninterpreted cells.
2. `wide` gives the table a row for each frame. `clocks`, `keys` and `planning` give each column a role, and
   `subjects` checks the trials. The result is a `Plan`.
3. `trials` follows the plan, and hands on the recorded values and times, with NaN for what is missing.
4. `sampling` and `rates` resample them, for a model that needs even steps.

`building` runs the stages. Each counts what it leaves out in `notes`, and `summary` alone words that.
"""

from crl.io.dataset import Dataset
from crl.io.formats.acclaim import read_amc
from crl.io.formats.bvh import read_bvh
from crl.io.formats.uavdt import read_uavdt
from crl.io.reading import read
from crl.io.recording import Recording

__all__ = ["Dataset", "Recording", "read", "read_amc", "read_bvh", "read_uavdt"]
