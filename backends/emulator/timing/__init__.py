"""A cycle-level model of one compute unit, driven by the waves' traces. It gives cycles, and never a time."""
