"""From .ckd text to checked tile IR."""

from ckdsl.frontend import composites as composites  # these add to the built-ins
from ckdsl.frontend import scans as scans
from ckdsl.frontend import sorting as sorting
from ckdsl.frontend.module import SourceModule, load_file, load_text

__all__ = ["SourceModule", "load_file", "load_text"]
