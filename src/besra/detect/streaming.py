"""Yield results for a list of sources in order, while decoding and prediction run concurrently."""

import io
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from itertools import chain, groupby, islice
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from besra.detect.predictors import Predictor
from besra.detect.truncation import truncate_detections, warn_truncated
from besra.detections import Detections
from besra.devices.cpu.thread_pool import disable_thread_pool
from besra.errors import Error, error_context
from besra.graph import Array
from besra.media.frames import Frame, as_frame
from besra.media.sources import Source

if TYPE_CHECKING:
    from PIL import Image

_BATCH_SIZE = 8  # a few batches of decoded frames are in memory at a time


@dataclass(frozen=True, eq=False, kw_only=True)
class Result(Detections):
    """Detections with a reference to their image, which therefore stays in memory."""

    media_source: Source = field(repr=False)
    frame: int
    """The index of the frame in a video, or of the page in an image file."""
    decoded_frame: Frame = field(repr=False)
    frame_rate: Fraction | None = field(repr=False)
    """A video's results per second."""

    @property
    def source(self) -> str:
        return str(self.media_source)

    @property
    def image(self) -> Array:
        """BGR, with any orientation metadata applied."""
        return self.decoded_frame.as_bgr()

    def plot(self) -> "Image.Image":
        from besra.media.drawing import annotate

        return annotate(self.image, self)

    def crops(self) -> list["Image.Image"]:
        from besra.media.drawing import crop_detections

        return crop_detections(self.image, self)

    def _repr_jpeg_(self) -> bytes:
        self.plot().save(buffer := io.BytesIO(), "JPEG", quality=90)
        return buffer.getvalue()

    def _repr_html_(self) -> None:  # type: ignore[override]
        """Disable the table, which a notebook would prefer to the image."""


class _FrameTask(NamedTuple):
    source: Source
    frame_index: int
    image: "Array | str"
    """Pixels, or the path of an image file that the worker decodes."""
    frame_rate: Fraction | None = None
    is_live: bool = False


class _LiveStreamError(Error):
    """Corrupt data in a live stream, which must not end the stream."""


_Tasks: TypeAlias = list[_FrameTask | Error]
_Worker: TypeAlias = Callable[[_Tasks], list[Result | Error]]
_Outcomes: TypeAlias = Generator[Result | Error, None, None]


def stream_results(
    predictor: Predictor,
    thread_count: int,
    sources: list[Source],
    stride: int,
    starts: Mapping[str, int],
    on_error: Callable[[Error], None] | None,
) -> Generator[Result, None, None]:
    """Implement `Detector.stream`, with one warning for each source that has a truncated result."""
    max_detections, truncated_sources = predictor.options.max_detections, set[str]()

    batch_size = _BATCH_SIZE if predictor.has_batches else 1
    worker = partial(_run_tasks, predictor)
    with closing(_map_frames(worker, sources, thread_count, batch_size, stride, starts)) as outcomes:
        for outcome in outcomes:
            if isinstance(outcome, Result):
                if outcome.is_truncated and outcome.source not in truncated_sources:
                    truncated_sources.add(outcome.source)
                    warn_truncated(outcome.source, max_detections)
                yield outcome
            elif on_error:
                on_error(outcome)
            elif isinstance(outcome, _LiveStreamError):
                warnings.warn(str(outcome), stacklevel=2)
            else:
                raise outcome


def _run_tasks(predictor: Predictor, tasks: _Tasks) -> list[Result | Error]:
    """Decode and predict a batch. An error is the outcome of only the task that caused it."""
    valid, color = [x for x in tasks if isinstance(x, _FrameTask)], predictor.recipe.color or "bgr"
    try:
        frames = [as_frame(task.image, "bgr", "bgr") for task in valid]
        predictions = list(predictor.predict_batch(frame.with_output_color(color) for frame in frames))
    except Error as error:
        return [error] if len(tasks) == 1 else [_run_tasks(predictor, [task])[0] for task in tasks]
    results = map(partial(_create_result, predictor.options.max_detections), valid, frames, predictions)
    return [task if isinstance(task, Error) else next(results) for task in tasks]


def _create_result(max_detections: int, task: _FrameTask, frame: Frame, detections: Detections) -> Result:
    fields = vars(truncate_detections(detections, max_detections))
    source, index, _, frame_rate, _ = task
    return Result(**fields, media_source=source, frame=index, decoded_frame=frame, frame_rate=frame_rate)


def _map_frames(
    worker: _Worker,
    sources: list[Source],
    thread_count: int,
    batch_size: int,
    stride: int,
    starts: Mapping[str, int],
) -> _Outcomes:
    """Apply `worker` to each frame, in order, and in parallel where that is faster."""
    for may_be_live, group in groupby(sources, lambda source: source.is_live):
        group_sources = list(group)
        is_single_image = [source.kind for source in group_sources] == ["image"]
        with closing(_read_sources(group_sources, stride, starts)) as tasks:
            # A live frame must not wait in a queue, and a single image is fastest with all threads on it.
            for is_serial, run in groupby(
                tasks, lambda x: is_single_image or (may_be_live if isinstance(x, Error) else x.is_live)
            ):
                batches = _split_batches(run, 1 if is_serial else batch_size)
                if is_serial:
                    yield from chain.from_iterable(map(worker, batches))
                else:
                    yield from _map_parallel(worker, batches, thread_count)


def _split_batches(tasks: Iterator[_FrameTask | Error], batch_size: int) -> Iterator[_Tasks]:
    while batch := list(islice(tasks, batch_size)):
        yield batch


def _read_sources(
    sources: Iterable[Source], stride: int, starts: Mapping[str, int]
) -> Generator[_FrameTask | Error, None, None]:
    for source in sources:
        try:
            yield from _read_source(source, stride, starts.get(source.location, starts.get(str(source), 0)))
        except Error as error:
            yield error


def _read_source(source: Source, stride: int, start: int) -> Iterator[_FrameTask | Error]:
    if source.error:
        raise Error(f"{source}: {source.error}")
    if source.kind == "image":
        if not start:
            yield _FrameTask(source, 0, source.location)
    elif source.kind == "pages":
        from besra.media.images import read_pages

        with closing(read_pages(source.location, stride, start)) as pages:
            for index, page in pages:  # a page is RGB
                yield (page if isinstance(page, Error) else _FrameTask(source, index, page[..., ::-1]))
    else:
        with error_context(source):  # the optional dependency may be missing
            from besra.media.video import read_frames

        with closing(read_frames(source, stride, start)) as items:
            for item in items:
                yield _LiveStreamError(*item.args) if isinstance(item, Error) else _FrameTask(source, *item)


def _map_parallel(worker: _Worker, batches: Iterator[_Tasks], thread_count: int) -> _Outcomes:
    """Run one batch per thread, which avoids a barrier after every layer."""
    pool = ThreadPoolExecutor(thread_count, "besra-stream", initializer=disable_thread_pool)
    pending = deque[Future[list[Result | Error]]]()
    try:
        for batch in batches:
            pending.append(pool.submit(worker, batch))
            if len(pending) > thread_count + 1:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
