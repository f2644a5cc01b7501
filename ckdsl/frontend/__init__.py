"""From .ckd text to checked tile IR."""

from ckdsl.frontend import composites as composites  # which adds to the built-ins
from ckdsl.frontend.module import SourceModule, load_file, load_text

__all__ = ["SourceModule", "load_file", "load_text"]
