"""The CUDA back end, for few tokens."""
