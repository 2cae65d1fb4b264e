"""The Triton back end, for long sequences. Importing `launch` loads Triton."""
