import pytest

from hotloop import LLM
from tests.text.tiny_tokenizers import save_checkpoint


@pytest.fixture(scope="package")
def llm(tmp_path_factory):
    """A tiny chat model with a byte-fallback tokenizer."""
    directory = save_checkpoint(tmp_path_factory.mktemp("model"), "byte_fallback")
    with LLM(directory, device="cpu", kv_cache_tokens=1024) as llm:
        yield llm
