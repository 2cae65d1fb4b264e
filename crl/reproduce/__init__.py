"""The experiments behind the published figures."""
