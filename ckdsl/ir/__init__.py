"""The typed tile IR, and what can be known about it without a target."""
