"""Download a model from the Hugging Face Hub into huggingface_hub's cache."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from glob import escape
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from besra.errors import Error, error_context, import_optional
from besra.support.console import is_stderr_tty
from besra.support.files import LoadedFile
from besra.zoo.directories import CONFIG_NAMES, select_model_name

_SCHEME = re.compile(r"hf:/+")  # pathlib merges the slashes
_ADDRESS = re.compile(r"([\w.-]+/[\w.-]+)(?:@(refs/pr/\d+|[^/]+))?(?:/(.+))?")
_LOCATION_ENTRY = re.compile(rb"\n\x08location\x12([\x01-\x7f])")
"""In ONNX's encoding, the key of a tensor's external data file, and the length of that file's name."""
_NON_DATA_SUFFIXES = (".onnx", ".json", ".md", ".safetensors", ".gitattributes")
"""If a repository has only such files, a start need not scan the model for references to external data."""
_LOGIN = "run `hf auth login` or set HF_TOKEN"


class HubAddress(NamedTuple):
    repository: str
    revision: str | None
    path: str
    """A file or a directory in the repository. It is empty for the root."""

    def __str__(self) -> str:
        return f"hf://{self.repository}{f'@{self.revision}' if self.revision else ''}/{self.path}".rstrip("/")


def parse_address(text: str) -> HubAddress | None:
    """Return None unless `text` has the scheme.

    >>> parse_address("hf://owner/name@refs/pr/1/onnx/model.onnx")
    HubAddress(repository='owner/name', revision='refs/pr/1', path='onnx/model.onnx')
    """
    if not (scheme := _SCHEME.match(text)):
        return None
    if not (match := _ADDRESS.fullmatch(text, scheme.end())):
        raise Error(f"hf://{text[scheme.end() :]}: the address must be hf://OWNER/NAME[@REVISION][/FILE]")
    repository, revision, path = match.groups()
    return HubAddress(repository, revision and unquote(revision), path or "")


def fetch_model(address: HubAddress) -> Path:
    """Download the model, its configuration and its external data unless cached, and return its path."""
    with error_context(address):
        constants = import_optional("huggingface_hub.constants", "hub")
        constants.HF_HUB_DISABLE_TELEMETRY = True  # its environment variable is read only on import
        try:
            return _download_model(address)
        except Error:
            raise
        except Exception as error:  # those of the library, its HTTP client and hf_xet share no base class
            raise Error(_describe_failure(error)) from error


def _download_model(address: HubAddress) -> Path:
    import huggingface_hub as hub
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    api = hub.HfApi()
    revision = api.resolve_revision(address.repository, revision=address.revision)
    try:
        entries: Iterable[object] = hub.get_cached_repo_tree(address.repository, revision=revision)
    except CachedRepoTreeNotFoundError:
        entries = api.list_repo_tree(address.repository, recursive=True, revision=revision.resolved)
    names = {entry.path for entry in entries if isinstance(entry, hub.RepoFile)}

    def download_files(*requested_names: str) -> Path:
        patterns = list(map(escape, requested_names))
        keywords: dict[str, Any] = {"allow_patterns": patterns, "tqdm_class": _get_progress_class()}
        return Path(hub.snapshot_download(address.repository, revision=revision, **keywords))

    model_name = address.path if address.path in names else _select_model(names, address.path)
    directory = posixpath.dirname(model_name)
    config_directories = directory, posixpath.dirname(directory)
    config_names = [posixpath.join(parent, name) for parent in config_directories for name in CONFIG_NAMES]
    root = download_files(model_name, *config_names)
    if candidates := {name for name in names if not name.endswith(_NON_DATA_SUFFIXES)}:
        references = (posixpath.join(directory, name) for name in _find_data_names(root / model_name))
        if data_names := candidates.intersection(map(posixpath.normpath, references)):
            download_files(*data_names)
    return root / model_name


def _select_model(names: set[str], directory: str) -> str:
    prefix = directory and f"{directory}/"
    if not (members := [name.removeprefix(prefix) for name in names if name.startswith(prefix)]):
        onnx_names = ", ".join(sorted(name for name in names if name.endswith(".onnx"))) or "none"
        raise Error(f"the repository has no such file; its ONNX files are: {onnx_names}")
    return prefix + select_model_name(members)


def _find_data_names(path: Path) -> Iterator[str]:
    """Yield the names of an ONNX model's external data files. Parsing it would slow every start."""
    content = bytes(LoadedFile.read(path).content)
    for match in _LOCATION_ENTRY.finditer(content):
        yield content[match.end() : match.end() + ord(match[1])].decode(errors="replace")


def _get_progress_class() -> type:
    from tqdm import tqdm

    class DownloadProgress(tqdm):  # type: ignore[misc]
        """Shown only on a terminal, and not for files that are cached."""

        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(
                *arguments, **keywords | {"disable": not is_stderr_tty(), "delay": 1, "leave": False}
            )

    return DownloadProgress


def _describe_failure(error: BaseException) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.HFValidationError):
        return f"the address is invalid: {error}"
    cause: Any = error
    while not isinstance(cause, errors.HfHubHTTPError) and cause.__cause__:
        cause = cause.__cause__
    if not isinstance(cause, errors.HfHubHTTPError):
        reason = "HF_HUB_OFFLINE is set" if isinstance(cause, errors.OfflineModeIsEnabled) else repr(cause)
        return (
            f"the model is not in the cache, and cannot be downloaded ({reason}); retry with network access"
        )
    status = f"HTTP {cause.response.status_code}"
    if isinstance(cause, errors.GatedRepoError):
        return f"the repository is gated ({status}); accept its terms on its web page, then {_LOGIN}"
    if isinstance(cause, errors.RepositoryNotFoundError):
        return f"there is no such repository ({status}); check the name, or if it is private, {_LOGIN}"
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"the repository has no such revision ({status}); give a branch, a tag or a commit hash"
    return f"cannot download the model ({status}: {cause.server_message or cause.response.reason_phrase})"
