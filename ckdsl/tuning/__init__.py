"""Building many kernels at once, and searching for the fastest schedule of one."""
