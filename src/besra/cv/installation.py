"""Patches besra's implementations into cv2, and keeps the rest of cv2 working with them."""

import importlib
import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from os import PathLike, fspath
from typing import Any

from besra.cv import dnn, settings
from besra.errors import Error, require

_OPENCV_SUFFIXES = (".t7", ".net", ".xml", ".bin")
"""Suffixes of Torch and OpenVINO files, which only OpenCV reads."""


def install_into_cv2(names: Mapping[str, Any]) -> None:
    """Set `names` on cv2, and all of `dnn`'s public names on cv2.dnn."""
    try:
        cv2: Any = importlib.import_module("cv2")
    except ModuleNotFoundError:
        raise Error("cv2 is missing; install OpenCV, or use besra.cv directly, which needs none") from None
    if issubclass(cv2.dnn.Net, dnn.Net):
        return
    error_type = type("error", (Error, cv2.error), {"__module__": "cv2"})
    read_net = cv2.dnn.readNet
    set_threads = cv2.setNumThreads
    _install_model_proxies(cv2, read_net)
    for name, value in names.items():
        setattr(cv2, name, _translate_errors(error_type, value))
    for name in dnn.__all__:
        setattr(cv2.dnn, name, _translate_errors(error_type, getattr(dnn, name)))
    cv2.dnn.readNet = _combine_readers(cv2.dnn.readNet, read_net)

    def setNumThreads(nthreads: int) -> None:
        set_threads(nthreads)
        settings.setNumThreads(nthreads)

    cv2.setNumThreads = setNumThreads
    if settings.threads is None and cv2.getNumThreads() < settings.getNumThreads():
        settings.setNumThreads(cv2.getNumThreads())  # the program has set a limit already


def _translate_errors(error_type: type[Exception], value: Any) -> Any:
    """Wrap a function, or a class's public methods, to raise `error_type` instead of `besra.Error`."""
    if inspect.isclass(value):
        for name, member in list(vars(value).items()):
            is_public = name == "__init__" or not name.startswith("_")
            if is_public and inspect.isfunction(member) and not hasattr(member, "error_type"):
                setattr(value, name, _translate_errors(error_type, member))
    if not inspect.isfunction(value):
        return value

    @wraps(value)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return value(*args, **kwargs)
        except Error as cause:
            translated = error_type(*cause.args)
            vars(translated).update(msg=str(cause), err=str(cause))
            raise translated.with_traceback(cause.__traceback__) from None

    vars(wrapper)["error_type"] = error_type  # prevents rewrapping, as a class has several names
    return wrapper


def _combine_readers(besra_reader: Callable[..., Any], cv2_reader: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(besra_reader)
    def readNet(*args: Any, **kwargs: Any) -> Any:
        paths = [fspath(x) for x in (*args, *kwargs.values()) if isinstance(x, str | PathLike) and x]
        needs_opencv = paths and all(path.lower().endswith(_OPENCV_SUFFIXES) for path in paths)
        return (cv2_reader if needs_opencv else besra_reader)(*args, **kwargs)

    return readNet


def _install_model_proxies(cv2: Any, read_net: Callable[..., Any]) -> None:
    """Proxy OpenCV's models for other tasks. They cannot run besra's `Net`, so OpenCV rereads its files."""

    def to_native(value: Any) -> Any:
        if not isinstance(value, dnn.Net):
            return value
        files = value.structure.files
        is_on_disk = files and all(x.path.is_file() for x in files)
        require(is_on_disk, "OpenCV's model classes need a Net that was read from files on disk")
        require(not value.structure.is_edited, "OpenCV's model classes cannot take a Net that was edited")
        return read_net(*map(str, files))

    for name, wrapped in list(vars(cv2.dnn).items()):
        if name not in dnn.__all__ and inspect.isclass(wrapped) and cv2.dnn.Model in wrapped.__mro__:
            members = {"wrapped": wrapped, "to_native": to_native, "__module__": wrapped.__module__}
            proxy = _ProxyType(name, (), members)
            setattr(cv2.dnn, name, proxy)
            setattr(cv2, f"dnn_{name}", proxy)


class _ProxyType(type):
    """The metaclass of a proxy for an OpenCV class, which applies `to_native` to constructor arguments.

    A proxy is not a subclass, because OpenCV corrupts the heap when it frees an instance of a subclass.
    """

    wrapped: Any
    to_native: Callable[[Any], Any]

    def __new__(cls, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> Any:
        if not bases:
            return super().__new__(cls, name, bases, members)
        # A program's own subclass of a proxy derives from the wrapped class, as it would without besra.
        bases = tuple(x._create_subclass() if isinstance(x, _ProxyType) else x for x in bases)
        return type(name, bases, members)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._convert_arguments(cls.wrapped)(*args, **kwargs)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.wrapped, name)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.wrapped)

    def _create_subclass(cls) -> type:
        return type(cls.__name__, (cls.wrapped,), {"__init__": cls._convert_arguments(cls.wrapped.__init__)})

    def _convert_arguments(cls, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return function(*map(cls.to_native, args), **{key: cls.to_native(x) for key, x in kwargs.items()})

        return wrapper
