"""The suites of `ckdsl bench`: each case is checked, and then timed beside a baseline."""
