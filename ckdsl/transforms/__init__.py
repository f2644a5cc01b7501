"""Rewrites of the tile IR that keep its meaning and make it cheaper. `ckdsl.lowering` lists every pass in order."""
