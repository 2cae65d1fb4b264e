"""The fused C++ back end."""
