"""Shared code of the benchmarks. Run each from the project's root, on an idle machine."""

from pathlib import Path

from besra.support.timing import time_interleaved

__all__ = ["IMAGE_DIRECTORY", "SHARED", "print_times", "time_interleaved"]

SHARED = Path(__file__).resolve().parents[2] / "shared"
IMAGE_DIRECTORY = SHARED / "images" / "photos"


def print_times(case, times):
    """Print one line, which ends in the fastest peer's time divided by besra's."""
    peers = [seconds for name, seconds in times.items() if not name.startswith("besra")]
    ratio = f"  => {min(peers) / times['besra']:.2f}x" if peers and "besra" in times else ""
    print(
        f"{case:44}" + "".join(f"  {name} {1e3 * t:.4g}" for name, t in times.items()) + f" ms{ratio}",
        flush=True,
    )
