"""Locating a checkpoint's files, in a directory or on the Hugging Face hub."""

import fnmatch
import importlib
import logging
import os
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from types import ModuleType

from hotloop.config_reader import JsonConfigReader
from hotloop.models.weight_loader import format_names
from hotloop.quantization.msmodelslim import DESCRIPTION_PREFIX, WEIGHTS_PREFIX

_logger = logging.getLogger("hotloop")

CONFIG_NAME = "config.json"
ADAPTER_CONFIG_NAME = "adapter_config.json"
_WEIGHTS_NAME = "model.safetensors"
_INDEX_SUFFIX = ".index.json"
_LISTING_TIMEOUT_SECONDS = 30


def import_dependency(package: str) -> ModuleType:
    """Import a package of the `models` extra."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"loading a model requires {error.name}, from hotloop's `models` extra. Install it with"
            ' `pip install ".[models]"` in a clone of hotloop',
            name=error.name,
        ) from error


class CheckpointFiles:
    """The files of a local checkpoint, by name relative to `directory`."""

    commit_hash: str | None = None

    def __init__(self, directory: Path) -> None:
        self.source = str(directory)
        self.directory = directory

    def find_file(self, name: str) -> Path | None:
        """Return the local path of the file `name`, or None if the checkpoint has no such file."""
        path = self.directory / name
        return path if path.is_file() else None

    def list_files(self, pattern: str) -> list[str]:
        """Return the sorted names that match the glob `pattern`."""
        paths = self.directory.glob(pattern)
        return sorted(path.relative_to(self.directory).as_posix() for path in paths)

    def read_json(self, name: str) -> JsonConfigReader | None:
        path = self.find_file(name)
        return None if path is None else JsonConfigReader.from_file(path)


class HubCheckpointFiles(CheckpointFiles):
    """The files of one commit of a hub repository, which are downloaded on first use.

    huggingface_hub implements the cache, authentication and offline mode.
    """

    def __init__(self, repo_id: str, revision: str | None) -> None:
        self._hub = import_dependency("huggingface_hub")
        self._errors = errors = import_dependency("huggingface_hub.errors")
        try:
            config_path = self._download_config(repo_id, revision)
        except errors.GatedRepoError:
            raise  # its message explains how to request access
        except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
            raise FileNotFoundError(
                f"{repo_id!r} is neither a directory nor a hub model that you can read"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise FileNotFoundError(f"{repo_id} has no revision {revision!r}") from error
        except errors.LocalEntryNotFoundError as error:
            raise FileNotFoundError(
                f"{repo_id!r} is neither a directory nor in the hub cache at revision"
                f" {revision or 'main'!r}, and the hub is offline or unreachable"
            ) from error
        except errors.EntryNotFoundError as error:
            raise FileNotFoundError(f"{repo_id} has no {CONFIG_NAME}") from error
        super().__init__(Path(config_path).parent)
        self.source = repo_id
        self.commit_hash = self.directory.name  # the cache names each snapshot after its commit
        self._file_names = self._fetch_file_names()

    def find_file(self, name: str) -> Path | None:
        if self._file_names is not None and name not in self._file_names:
            return None
        try:
            return Path(self._hub.hf_hub_download(self.source, name, revision=self.commit_hash))
        except self._errors.RemoteEntryNotFoundError:
            return None

    def list_files(self, pattern: str) -> list[str]:
        if self._file_names is None:
            return super().list_files(pattern)
        return sorted(fnmatch.filter(self._file_names, pattern))

    def _download_config(self, repo_id: str, revision: str | None) -> str:
        """Return the local path of the model's config, or else of the adapter's."""
        try:
            return self._hub.hf_hub_download(repo_id, CONFIG_NAME, revision=revision)
        except self._errors.EntryNotFoundError:  # missing from the repository, or from the cache
            return self._hub.hf_hub_download(repo_id, ADAPTER_CONFIG_NAME, revision=revision)

    def _fetch_file_names(self) -> set[str] | None:
        """Return the names that `find_file` can provide, or None if it must request each file."""
        try:
            info = self._hub.model_info(
                self.source, revision=self.commit_hash, timeout=_LISTING_TIMEOUT_SECONDS
            )
        except self._errors.HfHubHTTPError as error:
            # Downloads may still work: a mirror may omit this API, which has its own rate limit.
            if error.response.status_code in (HTTPStatus.NOT_FOUND, HTTPStatus.TOO_MANY_REQUESTS):
                return None
            failure: Exception = error
        except Exception as error:  # connection errors have the types of the hub's HTTP client
            failure = error
        else:
            return {file.rfilename for file in info.siblings}
        if not isinstance(failure, self._errors.OfflineModeIsEnabled):
            _logger.warning("Using only the cached files of %s: %s", self.source, failure)
        return set(super().list_files("**/*"))


def open_checkpoint_files(source: str | os.PathLike[str], revision: str | None) -> CheckpointFiles:
    """A directory takes precedence over a hub id and ignores `revision`, as in transformers."""
    if revision is not None and not isinstance(revision, str):
        raise TypeError(f"revision must be a string or None, got {type(revision).__name__}")
    directory = Path(source).expanduser()
    if directory.is_dir():
        return CheckpointFiles(directory)
    return HubCheckpointFiles(os.fspath(source), revision)


def find_msmodelslim_description(files: CheckpointFiles) -> str | None:
    """Return the name of msmodelslim's description file, if the checkpoint has one."""
    if files.find_file(untyped_name := f"{DESCRIPTION_PREFIX}.json"):
        return untyped_name
    names = files.list_files(f"{DESCRIPTION_PREFIX}_*.json")
    if len(names) > 1:
        raise ValueError(f"{files.source} has several description files: {format_names(names)}")
    return names[0] if names else None


def resolve_weight_files(
    files: CheckpointFiles, config: JsonConfigReader, description_name: str | None
) -> list[Path]:
    """Return the paths of the safetensors shards, in the order of precedence of transformers."""
    names = _select_weight_files(files, config, description_name)
    if names[0].endswith(_INDEX_SUFFIX) and (index := files.read_json(names[0])):
        names = _parse_shard_names(index)
    paths = {name: files.find_file(name) for name in names}
    if missing := [name for name, path in paths.items() if path is None]:
        raise FileNotFoundError(f"{files.source} is missing the files {format_names(missing)}")
    return [path for path in paths.values() if path is not None]


def _select_weight_files(
    files: CheckpointFiles, config: JsonConfigReader, description_name: str | None
) -> list[str]:
    """Return the names of the shards, or the name of their index."""
    if (explicit_name := config.get("transformers_weights")) is not None:
        if not _is_safetensors_name(explicit_name, allow_index=True):
            reason = "it must name a safetensors file or index inside the checkpoint"
            config.raise_unsupported("transformers_weights", reason)
        return [explicit_name]
    if description_name and (names := _list_msmodelslim_weights(files, description_name)):
        return names
    if name := _find_weights_or_index(files, _WEIGHTS_NAME):
        return [name]
    raise FileNotFoundError(
        f"{files.source} has neither {_WEIGHTS_NAME} nor {_WEIGHTS_NAME}{_INDEX_SUFFIX};"
        " hotloop reads only safetensors files"
    )


def _find_weights_or_index(files: CheckpointFiles, weights_name: str) -> str | None:
    """A single file takes precedence over an index, which an earlier save may have left."""
    for name in weights_name, weights_name + _INDEX_SUFFIX:
        if files.find_file(name):
            return name
    return None


def _list_msmodelslim_weights(files: CheckpointFiles, description_name: str) -> list[str]:
    """Return the names of msmodelslim's shards or of their index. They include the scheme."""
    type_suffix = description_name.removeprefix(DESCRIPTION_PREFIX).removesuffix(".json")
    if name := _find_weights_or_index(files, f"{WEIGHTS_PREFIX}{type_suffix}.safetensors"):
        return [name]
    index_names = files.list_files(f"{WEIGHTS_PREFIX}*.safetensors{_INDEX_SUFFIX}")
    if len(index_names) > 1:
        raise ValueError(f"{files.source} has several index files: {format_names(index_names)}")
    if not index_names:
        return files.list_files(f"{WEIGHTS_PREFIX}*.safetensors")
    weights_name = index_names[0].removesuffix(_INDEX_SUFFIX)
    return [weights_name] if files.find_file(weights_name) else index_names


def _parse_shard_names(index: JsonConfigReader) -> list[str]:
    weight_map = index.get_section("weight_map")
    if not weight_map.values:
        index.raise_unsupported("weight_map", "it must map tensor names to shard files")
    for tensor_name, shard_name in weight_map.values.items():
        if not _is_safetensors_name(shard_name):
            reason = "a shard must be a safetensors file inside the checkpoint"
            weight_map.raise_unsupported(tensor_name, reason)
    return sorted(set(weight_map.values.values()))


def _is_safetensors_name(name: object, allow_index: bool = False) -> bool:
    if not isinstance(name, str):
        return False
    path = PurePosixPath(name.removesuffix(_INDEX_SUFFIX) if allow_index else name)
    return path.suffix == ".safetensors" and not path.is_absolute() and ".." not in path.parts
