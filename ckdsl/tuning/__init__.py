"""The autotuner, and building many kernels at once."""
