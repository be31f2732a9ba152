import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hotloop import LLM
from tests.engine.helpers import get_core
from tests.models.model_helpers import create_reference_model

EOS_TOKEN_ID = 256


@pytest.fixture(scope="session")
def reference():
    """A small transformers model with a token for each byte, and an EOS token."""
    return create_reference_model(
        vocab_size=257, max_position_embeddings=128, eos_token_id=EOS_TOKEN_ID
    )


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory, reference):
    path = tmp_path_factory.mktemp("model")
    reference.save_pretrained(path)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: token for token, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture
def create_llm(model_directory):
    """Creates CPU LLMs that keep a step in flight, as on a GPU, and checks them for page leaks."""
    llms = []

    def create(source=model_directory, **options):
        llm = LLM(source, **dict(device="cpu", kv_cache_tokens=2048) | options)
        get_core(llm).executor.runner.max_in_flight_steps = 1
        llms.append(llm)
        return llm

    yield create
    for llm in llms:
        llm.close()
        assert llm.stats().free_pages == llm.stats().total_pages


@pytest.fixture
def llm(create_llm):
    return create_llm()
