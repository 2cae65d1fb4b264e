"""MechanismMoE: how a system drifts between its known regimes."""
