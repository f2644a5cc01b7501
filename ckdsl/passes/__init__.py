"""Rewrites of the tile IR that need neither layouts nor buffers. `ckdsl.compiler` lists them in order."""
