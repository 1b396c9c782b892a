"""Detection on a Ray cluster."""

import io
import json
import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

from besra.detect import Detector
from besra.detect.detector import get_constructor_arguments
from besra.detect.truncation import warn_truncated
from besra.detections import Detections
from besra.errors import Error, import_optional, require
from besra.media.probing import probe_streams
from besra.media.sources import expand_sources
from besra.media.urls import redact_secrets
from besra.results.settings import SettingsFile
from besra.support.console import escape_unprintable, is_stderr_tty
from besra.support.files import PathName, as_path, write_atomically
from besra.support.locking import lock_output
from besra.support.validation import require_error_handler, require_positive_int

arrow, parquet = (import_optional(name, "ray") for name in ("pyarrow", "pyarrow.parquet"))

_FILES_PER_BLOCK = 32
_WORKERS_PER_SHARED_GPU = 3  # so that decoding, copying and computing overlap
_FAILED_SOURCES_KEY = b"besra.failed_sources"  # in the metadata of a Parquet file
_FLOAT_LIST = arrow.list_(arrow.float32())
_DETECTION_FIELDS = [
    ("xyxy", _FLOAT_LIST),
    ("confidence", arrow.float32()),
    ("class_id", arrow.int64()),
    ("label", arrow.string()),
    ("keypoints", arrow.list_(_FLOAT_LIST)),
    ("keypoint_confidence", _FLOAT_LIST),
    ("xywhr", _FLOAT_LIST),
    ("mask", arrow.struct([("size", arrow.list_(arrow.int64())), ("counts", arrow.string())])),
]
SCHEMA = arrow.schema(
    [
        ("source", arrow.string()),
        *((name, arrow.int64()) for name in ("frame", "width", "height")),
        ("detections", arrow.list_(arrow.struct(_DETECTION_FIELDS))),
        ("is_truncated", arrow.bool_()),
        ("error", arrow.string()),
    ]
)
"""A row mirrors a JSON Lines record. For an unreadable file or frame it has only `source` and `error`."""


class Detect:
    """A callable class for `map_batches`, which takes the detector through `fn_constructor_args`.

    A batch has `image` in RGB, from `read_images`; or `bytes`, from `read_binary_files`; or only `path`.
    """

    def __init__(self, detector: Detector, stride: int = 1) -> None:
        require_positive_int("stride", stride)
        self._detector, self._stride = detector, stride

    def __call__(self, batch: Mapping[str, Any]) -> Any:
        images = next((batch[name] for name in ("image", "bytes") if name in batch), None)
        if images is None and "path" not in batch:
            raise Error(f"a batch needs image, bytes or path, but has {list(batch)}")
        paths = batch["path"] if "path" in batch else [None] * len(next(iter(batch.values())))
        rows: list[dict[str, Any]] = []
        for index, path in enumerate(paths):
            rows += self._detect_rows(path and os.fsdecode(path), None if images is None else images[index])
        return arrow.Table.from_pylist(rows, SCHEMA)

    def _detect_rows(self, source: str | None, image: Any) -> Iterator[dict[str, Any]]:
        name = source and _format_source(source)
        results: Iterable[Detections]
        errors: list[Error] = []
        try:
            if image is None:
                results = self._detector.stream(source, stride=self._stride, on_error=errors.append)
            else:
                results = [self._detector(image, color="rgb")]
            for result in results:
                width, height = result.image_size
                row = {"source": name, "frame": getattr(result, "frame", 0), "width": width, "height": height}
                yield row | {"detections": result.records(), "is_truncated": result.is_truncated}
        except Error as error:
            errors.append(error)
        yield from ({"source": name, "error": escape_unprintable(error)} for error in errors)


def _format_source(location: str) -> str:
    """Return `location` without secrets, and encodable as UTF-8."""
    return escape_unprintable(redact_secrets(location))


def save(
    detector: Detector,
    source: Any,
    output: PathName,
    address: str | None = None,
    *,
    stride: int = 1,
    resume: bool = False,
    on_error: Callable[[Error], None] | None = None,
) -> None:
    """Detect on a Ray cluster, and write a directory of Parquet files.

    Without an `address`, Ray starts locally. The workers must see the sources at the same paths, and each
    uses the detector's thread count.
    """
    require_positive_int("stride", stride)
    require_error_handler(on_error)
    directory = as_path(output)
    sources = probe_streams(expand_sources(source))
    require(not any(x.is_live for x in sources), "Ray accepts files, but no cameras or live streams")
    with lock_output(directory, is_directory=True):
        parts = sorted(directory.glob("*.parquet"))
        if parts and not resume:
            raise Error(f"{directory}: the output has results already; use another directory, or --resume")
        settings = SettingsFile(directory, True, detector, stride)
        if parts:
            settings.check_unchanged()
        settings.write()
        for unreadable in (x for x in sources if x.error):  # a worker would block on a pipe
            list(detector.stream(unreadable, on_error=on_error))
        finished_sources, saved_frames = _read_progress(parts)
        paths = dict.fromkeys(
            str(Path(x.location).absolute()) if x.is_file else x.location for x in sources if not x.error
        )
        rows = [{"path": os.fsencode(path)} for path in paths if _format_source(path) not in finished_sources]
        if not rows:
            return
        part_paths = (directory / f"{number:06}.parquet" for number in count(len(parts)))
        unused_paths = (path for path in part_paths if not path.exists())
        with closing(_run_workers(detector, rows, address, stride)) as tables:
            for table in tables:
                _write_part(table, next(unused_paths), saved_frames)
                for name in table.filter(table["is_truncated"])["source"].unique().to_pylist():
                    warn_truncated(name, get_constructor_arguments(detector)[1]["max_detections"])
                for message in table["error"].drop_null().to_pylist():
                    if not on_error:
                        raise Error(message)
                    on_error(Error(message))


def _read_progress(parts: list[Path]) -> tuple[set[str], set[tuple[str, int]]]:
    """Return the sources that were read without an error, and the saved (source, frame) of the others."""
    finished_sources, saved_frames = set[str](), set[tuple[str, int]]()
    for part in parts:
        try:
            table = parquet.read_table(part, columns=["source", "frame"])
            failed_sources = json.loads((table.schema.metadata or {}).get(_FAILED_SOURCES_KEY, "[]"))
        except (OSError, ValueError):
            raise Error(f"{part}: the file is damaged or not besra's; move it away to resume") from None
        sources = table["source"].unique().to_pylist()
        finished_sources.update(_format_source(x) for x in sources if x not in failed_sources)
        if failed_sources:
            saved_frames.update(key for key in _get_keys(table) if key[0] in failed_sources)
    return finished_sources, saved_frames


def _write_part(table: Any, path: Path, saved_frames: set[tuple[str, int]]) -> None:
    """Write the unsaved frames, with the sources that a resumed job must retry as metadata."""
    failed_sources = table.filter(table["error"].is_valid())["source"].unique().to_pylist()
    table = table.filter(table["error"].is_null()).drop_columns("error")
    if saved_frames:
        is_new = [key not in saved_frames for key in _get_keys(table)]
        table = table.filter(arrow.array(is_new, arrow.bool_()))
    table = table.replace_schema_metadata({_FAILED_SOURCES_KEY: json.dumps(failed_sources)})
    file = io.BytesIO()
    parquet.write_table(table, file)
    write_atomically(path, file.getvalue())


def _get_keys(table: Any) -> Iterator[tuple[str, int]]:
    return zip(table["source"].to_pylist(), table["frame"].to_pylist(), strict=True)


@contextmanager
def connect(address: str | None = None, **options: Any) -> Iterator[None]:
    """Join the cluster at `address`, or start one on the loopback interface, until the block ends.

    Unlike `ray.init`, which receives `options`, this requests no cloud metadata.
    An existing connection is reused, and stays open.
    """
    ray = import_optional("ray", "ray")
    if ray.is_initialized():
        yield
        return
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    with ExitStack() as patches:
        if not address or address == "local":
            address = "local"
            # Ray queries Google's metadata server for any TPU that it detects.
            options["resources"] = {"TPU": 0} | (options.get("resources") or {})
            # The API server starts even without a dashboard, only to run the usage module, which requests
            # cloud metadata even with reporting disabled. If Ray renames the method, `patch` raises.
            patches.enter_context(patch("ray._private.node.Node.start_api_server"))
            # Single-machine mode, for this process and its children: no route lookup for a public address.
            patches.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            environment = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
            patches.enter_context(patch.dict(os.environ, environment))
        try:
            ray.init(address, **options)
        except (ConnectionError, ValueError) as error:
            raise Error(f"cannot reach Ray at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def _plan_workers(
    nodes: list[dict[str, float]], device: str, thread_count: int
) -> tuple[int, dict[str, Any]]:
    """Return the number of workers that fit the resources of `nodes`, and Ray's options for each worker.

    Ray exposes only the reserved GPU to a worker, as index 0. So none is reserved for a `device` with
    an index, nor where Ray detects none, as with most OpenCL devices.
    """
    gpu_nodes = [node for node in nodes if node.get("GPU", 0) >= 1]
    reserves_gpu = device in ("cuda", "opencl") and bool(gpu_nodes)
    nodes = gpu_nodes if reserves_gpu else nodes
    cpu_count = min(thread_count, max(1, *(int(node.get("CPU", 0)) for node in nodes)))
    capacities = [int(node.get("CPU", 0)) // cpu_count for node in nodes]
    options: dict[str, Any] = {"num_cpus": cpu_count}
    if reserves_gpu:
        capacities = [min(n, int(node["GPU"])) for n, node in zip(capacities, nodes, strict=True)]
        options["num_gpus"] = 1
    elif not device.startswith("cpu"):
        capacities = [min(n, _WORKERS_PER_SHARED_GPU) for n in capacities]
        # Older versions of Ray hide all GPUs from a worker that reserves none.
        options["runtime_env"] = {"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}}
    return max(1, sum(capacities)), options


def _run_workers(
    detector: Detector, rows: list[dict[str, bytes]], address: str | None, stride: int
) -> Generator[Any, None, None]:
    """Run `Detect` on the cluster, and yield an Arrow table for each output block."""
    ray, data = import_optional("ray", "ray"), import_optional("ray.data", "ray")
    with connect(address, logging_level="ERROR", log_to_driver=False):
        logging.getLogger("ray.data").setLevel("ERROR")
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        device = get_constructor_arguments(detector)[1]["device"]
        worker_count, worker_options = _plan_workers(nodes, device, detector.threads)
        worker_count = min(worker_count, len(rows))
        block_count = min(len(rows), max(4 * worker_count, len(rows) // _FILES_PER_BLOCK))
        paths = data.from_items(rows, override_num_blocks=block_count)
        paths.context.enable_progress_bars = paths.context.enable_operator_progress_bars = is_stderr_tty()
        # Ray would split a long video's rows, and a resumed job would treat one saved part as complete.
        paths.context.target_max_block_size = None
        results = paths.map_batches(
            Detect,
            fn_constructor_args=(detector, stride),
            batch_size=1,  # Ray requires a size with GPUs, and a larger one would merge blocks.
            compute=data.ActorPoolStrategy(size=worker_count),
            **worker_options,
        )
        try:
            yield from results.iter_batches(batch_size=None, batch_format="pyarrow")
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise Error(f"a Ray worker failed; fix the cause and use --resume: {cause}") from error
