"""Versioned archives of plain trees, atomic writes and locks. It knows no model."""
