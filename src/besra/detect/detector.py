"""The public `Detector` class."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from numbers import Integral
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any, overload

from besra import formats
from besra.detect.label_files import find_names_files
from besra.detect.predictors import Predictor
from besra.detect.predictors.network import NetworkPredictor
from besra.detect.recipe import Labels, Recipe
from besra.detect.truncation import truncate_detections, warn_truncated
from besra.detections import DEFAULT_MAX_DETECTIONS, Detections
from besra.devices import open_device
from besra.errors import Error, error_context, require
from besra.graph import Graph
from besra.graph.reference.nms import NmsMethod
from besra.media.frames import Frame, ImageLike, as_frame
from besra.network.model_source import ModelSource
from besra.runtime.plan import LayerInfo
from besra.support.files import LoadedFile, PathName
from besra.support.validation import require_error_handler, require_positive_int
from besra.zoo import get_default_confidence, read_model_file

if TYPE_CHECKING:
    from besra.detect.streaming import Result

_GPU_STREAM_THREADS = 3  # so that decoding, copying and computing overlap


class Detector:
    """Detects objects with a model: its name, its file, or its two files in either order. Thread-safe.

    `model` may also be a directory as transformers saves one, or `hf://OWNER/NAME[@REVISION][/FILE]`; or a
    HOG model or its file, or a list of those. The default is the HOG people detector.

    `recipe` supplies what the model's file and family do not; `labels`, `size` and `iou` override it.
    Boxes must score above `confidence` and, if `classes` lists names or ids, belong to one of those classes.
    The default `confidence` is 0.25, unless a named model has its own.
    If `nms` is "linear" or "gaussian", an overlap lowers a box's score instead of suppressing the box.
    With `agnostic`, boxes of different classes suppress each other too; the default is the recipe's.
    With `tile`, a larger image is also processed in overlapping square tiles of that many pixels.
    """

    __slots__ = ("_device", "_keywords", "_models", "_predictor", "_threads")

    def __init__(
        self,
        model: Any = None,
        config: PathName | None = None,
        *,
        recipe: Recipe | PathName | None = None,
        labels: Labels | None = None,
        size: int | tuple[int, int] | None = None,
        confidence: float | None = None,
        iou: float | None = None,
        classes: Iterable[int | str] | int | str | None = None,
        max_detections: int = DEFAULT_MAX_DETECTIONS,
        nms: NmsMethod = "hard",
        agnostic: bool | None = None,
        tile: int | None = None,
        tile_overlap: float = 0.2,
        device: str = "cpu",
        precision: str = "fp32",
        threads: int | None = None,
    ) -> None:
        options: dict[str, Any] = {
            "confidence": get_default_confidence(model) if confidence is None else confidence,
            "classes": list(classes) if isinstance(classes, Iterator) else classes,
            "max_detections": max_detections,
            "nms": nms,
            "agnostic": agnostic,
        }
        overrides = build_recipe_overrides(recipe, labels, size, iou)
        opened_device = open_device(device, precision, threads)
        models = _read_models(model, config)
        source = ModelSource(*models) if models and _is_network(models[0]) else None
        predictor: Predictor
        with error_context(source and source.name):
            try:
                if source:
                    names_files = find_names_files(models)
                    predictor = NetworkPredictor(source, overrides, names_files, opened_device, **options)
                else:
                    from besra.detect.predictors.hog import HogPredictor

                    predictor = HogPredictor(models, overrides, opened_device, **options)
            except MemoryError as error:
                raise Error("there is not enough memory to compile the model; use a smaller size") from error
            if tile is not None:
                from besra.detect.predictors.tiled import TiledPredictor

                predictor = TiledPredictor(predictor, tile, tile_overlap)
        self._predictor, self._device, self._threads = predictor, opened_device.name, opened_device.threads
        if predictor.origins.get("labels") == "names file":  # a copy must not depend on that file
            overrides = replace(overrides, labels=predictor.recipe.labels)
        options |= {"recipe": overrides, "tile": tile, "tile_overlap": tile_overlap}
        options |= {"device": device, "precision": precision, "threads": threads}
        self._models, self._keywords = models or None, options

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the model's content, so that the receiving machine compiles it for its own hardware."""
        return partial(Detector, self._models, **self._keywords), ()

    @property
    def device(self) -> str:
        return self._device

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def recipe(self) -> Recipe:
        """The resolved recipe."""
        return self._predictor.recipe

    @property
    def origins(self) -> Mapping[str, str]:
        """Each value's origin: caller, metadata, config, names file, graph, input type, family or default."""
        return dict(self._predictor.origins)

    @property
    def workspace_bytes(self) -> int:
        """The size of the arena for a network's intermediate tensors."""
        return self._predictor.workspace_bytes

    @overload
    def __call__(self, image: list[Any] | tuple[Any, ...], *, color: str = "bgr") -> list[Detections]: ...
    @overload
    def __call__(self, image: ImageLike, *, color: str = "bgr") -> Detections: ...
    def __call__(self, image: Any, *, color: str = "bgr") -> Detections | list[Detections]:
        """Detect objects in a path, a file's bytes, a PIL image or a uint8 array, or in a list of those.

        `color` is an array's channel order. With `device="cuda"`, an array may be on that GPU already.
        """
        max_detections = self._predictor.options.max_detections
        if isinstance(image, (list, tuple)) or getattr(image, "ndim", 0) == 4:
            predictions = self._predictor.predict_batch(self._read_frame(x, color) for x in image)
            results = [truncate_detections(x, max_detections) for x in predictions]
            if any(result.is_truncated for result in results):
                warn_truncated("an image", max_detections)
            return results
        result = truncate_detections(self._predictor.predict(self._read_frame(image, color)), max_detections)
        if result.is_truncated:
            warn_truncated("an image", max_detections)
        return result

    def stream(
        self,
        source: Any,
        *,
        stride: int = 1,
        start: Mapping[str, int] | None = None,
        on_error: Callable[[Error], None] | None = None,
    ) -> Generator["Result", None, None]:
        """Yield a result for each frame of files, directories, globs, videos, streams and cameras, in order.

        Of a video, process every `stride`-th frame, beginning at the index that `start` has for its source.
        A source that cannot be read raises its error, or passes it to `on_error` if that is set.
        """
        from besra.detect.streaming import stream_results
        from besra.media.sources import expand_sources

        require_positive_int("stride", stride)
        require_error_handler(on_error)
        starts = {} if start is None else start
        is_valid = isinstance(starts, Mapping) and all(isinstance(n, Integral) for n in starts.values())
        require(is_valid, "start must be a dict that maps each source to the index of its first frame")
        thread_count = self.threads if self.device == "cpu" else _GPU_STREAM_THREADS
        return stream_results(self._predictor, thread_count, expand_sources(source), stride, starts, on_error)

    def profile(self, image: ImageLike, runs: int = 20) -> list[tuple[LayerInfo, float]]:
        """Return each layer and host step with its minimum seconds over `runs`, summed over the threads."""
        require_positive_int("runs", runs)
        return self._predictor.profile(self._read_frame(image, "bgr"), runs)

    def _read_frame(self, image: ImageLike, color: str) -> Frame:
        try:
            return as_frame(image, color, self._predictor.recipe.color or "bgr", self._device)
        except Error:
            from besra.media.sources import requires_streaming

            if isinstance(image, str | PathLike) and requires_streaming(str(fspath(image))):
                # The message omits the value, since a URL may hold a password.
                remedy = "for a directory, a glob, a video or a URL, use detector.stream(source)"
                raise Error(f"image is not a single image file; {remedy}") from None
            raise


def get_constructor_arguments(detector: Detector) -> tuple[Any, dict[str, Any]]:
    """Return the model and keywords that construct an equal detector, even if its files have changed."""
    return detector._models, dict(detector._keywords)


def get_class_ids(detector: Detector, selected_only: bool = False) -> list[int]:
    """Return the model's class ids, if it declares any, or only those that `classes` selects."""
    class_ids, options = detector._predictor.class_ids, detector._predictor.options
    if not selected_only:
        return class_ids.tolist()
    return class_ids[options.get_class_mask(class_ids)].tolist() or list(options.selected_ids or ())


def build_recipe_overrides(
    recipe: Recipe | PathName | None, labels: Labels | None, size: Any, iou: float | None
) -> Recipe:
    if not isinstance(recipe, Recipe):
        recipe = Recipe() if recipe is None else Recipe.load(recipe)
    return replace(recipe, **Recipe(labels=labels, size=size, iou=iou).to_dict())


def _read_models(model: Any, config: PathName | None) -> list[Any]:
    """Return one network's graph or files, or any number of HOG models, with paths replaced by files."""
    if model is None:
        require(config is None, "config requires a model, but model is None")
        return []
    items = [*model, config] if isinstance(model, list | tuple) else [model, config]
    items = [x for x in items if x is not None]
    models = [read_model_file(x) if isinstance(x, str | PathLike) else x for x in items]
    network_count = sum(map(_is_network, models))
    is_valid = models and (network_count == 0 or network_count == len(models) <= 2)
    require(is_valid, "model must be one network, or any number of HOG models")
    return models


def _is_network(x: Any) -> bool:
    return isinstance(x, Graph) or (isinstance(x, LoadedFile) and not formats.is_hog_model(x))
