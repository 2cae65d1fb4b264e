"""Turns existing models into sparse ones."""
