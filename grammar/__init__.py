"""The grammar of .ckd files, which `ckdsl.frontend.parser` reads."""
