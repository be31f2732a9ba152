"""Loading a checkpoint's tokenizer with transformers."""

import codecs
import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hotloop.config_reader import JsonConfigReader
from hotloop.models.checkpoint_files import CONFIG_NAME, CheckpointFiles, import_dependency

_SERIALIZED_TOKENIZER = "tokenizer.json"
_VOCABULARY_FILES = (_SERIALIZED_TOKENIZER, "tokenizer.model", "vocab.json")
_AUXILIARY_FILES = (
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    CONFIG_NAME,
)


def load_tokenizer(files: CheckpointFiles, model_config: JsonConfigReader) -> Any:
    """Return the tokenizer, or None if the checkpoint has no vocabulary file."""
    if not any(files.find_file(name) for name in _VOCABULARY_FILES):
        return None
    transformers = import_dependency("transformers")
    template_names = files.list_files("additional_chat_templates/*.jinja")
    names = (*_VOCABULARY_FILES, *_AUXILIARY_FILES, *template_names)
    paths = {name: path for name in names if (path := files.find_file(name))}
    # AutoTokenizer selects a class from these fields. Given no config, it would parse all of
    # config.json, with stricter type checks than the model needs.
    config = transformers.AutoConfig.for_model(model_config.get("model_type"))
    config.name_or_path = files.source
    for key in "tokenizer_class", "model_name":
        if key in model_config.values:
            setattr(config, key, model_config.get(key))
    with _get_directory_without_boms(files.directory, paths) as directory:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                directory, config=config, trust_remote_code=False
            )
            # transformers 5.17 gives this class a Metaspace pipeline, whatever the file defines.
            if isinstance(tokenizer, transformers.LlamaTokenizer) and _is_byte_level(paths):
                tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(directory)
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # the tokenizers library raises plain Exceptions
            _check_tokenizer_files(paths)
            raise ValueError(
                f"cannot load the tokenizer of {files.source} from {', '.join(paths)}:"
                f" {type(error).__name__}: {error!s:.500}"
            ) from error
    tokenizer.name_or_path = files.source
    return tokenizer


@contextlib.contextmanager
def _get_directory_without_boms(directory: Path, paths: Mapping[str, Path]) -> Iterator[Path]:
    """Yield `directory`, or a temporary copy of `paths` if one starts with a byte order mark.

    transformers rejects the mark in a JSON file, and would render it from a chat template.
    """
    if not any(map(_starts_with_bom, paths.values())):
        yield directory
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name, path in paths.items():
            copy = Path(temporary_directory, name)
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
        yield Path(temporary_directory)


def _starts_with_bom(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8


def _is_byte_level(paths: Mapping[str, Path]) -> bool:
    if _SERIALIZED_TOKENIZER not in paths:
        return False
    decoder = JsonConfigReader.from_file(paths[_SERIALIZED_TOKENIZER]).get("decoder", {})
    return any(stage.get("type") == "ByteLevel" for stage in decoder.get("decoders", [decoder]))


def _check_tokenizer_files(paths: Mapping[str, Path]) -> None:
    """Raise a ValueError that names a malformed file. The errors of transformers name none."""
    for name, path in paths.items():
        if path.suffix == ".model":  # binary
            continue
        try:
            text = path.read_text(encoding="utf-8-sig")
            if name == _SERIALIZED_TOKENIZER:
                import_dependency("tokenizers").Tokenizer.from_str(text)
        except Exception as error:
            raise ValueError(f"{path} is truncated or damaged: {error!s:.500}") from error
        if path.suffix == ".json":
            JsonConfigReader.from_file(path)
