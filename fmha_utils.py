"""ckdsl.fmha, under the name that scripts for Composable Kernel's dispatcher import.

`python -m fmha_utils SCRIPT [ARGUMENT...]` runs a script with this module, even one that puts CK's own on its path.
"""

from ckdsl.fmha import *  # noqa: F403

if __name__ == "__main__":
    import runpy
    import sys
    from pathlib import Path

    import ckdsl.fmha

    if len(sys.argv) < 2 or not Path(sys.argv[1]).is_file():
        sys.exit("usage: python -m fmha_utils SCRIPT [ARGUMENT...], where SCRIPT is a file")
    sys.modules["fmha_utils"] = ckdsl.fmha
    sys.argv = sys.argv[1:]
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    runpy.run_path(sys.argv[0], run_name="__main__")
