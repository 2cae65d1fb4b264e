"""Readers of recordings."""

from crl.io.acclaim import read_amc
from crl.io.bvh import read_bvh
from crl.io.dataset import Dataset, read
from crl.io.recording import Recording
from crl.io.uavdt import read_uavdt

__all__ = ["Dataset", "Recording", "read", "read_amc", "read_bvh", "read_uavdt"]
