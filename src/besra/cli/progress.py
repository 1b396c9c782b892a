"""A job's progress bar, shown on standard error if that is a terminal."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from besra.media.sources import Source
from besra.support.console import is_stderr_tty

Item = TypeVar("Item")


def show_progress(results: Iterable[Item], sources: list[Source], stride: int = 1) -> Iterator[Item]:
    if not is_stderr_tty() or [x.kind for x in sources] == ["image"]:
        yield from results
        return
    from tqdm import tqdm

    counts = [_count_results(source, stride) for source in sources]
    with tqdm(total=sum(filter(None, counts)) if all(counts) else None, unit="frame", leave=False) as bar:
        for result in results:
            with tqdm.external_write_mode():  # the caller's output appears above the bar
                yield result
            bar.update()


def _count_results(source: Source, stride: int) -> int | None:
    if source.kind != "video":
        return 1 if source.kind == "image" else None
    from besra.media.video import count_frames

    return count_frames(source, stride)
