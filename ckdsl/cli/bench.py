"""ckdsl bench"""

from __future__ import annotations

import click

from ckdsl.cli import bench_gemm


@click.group("bench", commands=[bench_gemm.command])
def command() -> None:
    """Check the library's results, and time them."""
