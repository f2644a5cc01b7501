"""Kernels built ahead of time: libraries for Python, and headers for C and C++."""
