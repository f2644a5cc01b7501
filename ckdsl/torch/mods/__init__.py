"""Turns FlexAttention's `score_mod` and `mask_mod`, which are Python, into .ckd functions."""
