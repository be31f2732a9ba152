"""`CausalLM.compute_logprobs` agrees with the model's logits, with any kind of head."""

from unittest import mock

import pytest

from hotloop.models import decoder, load_model
from hotloop.models.layers import LayerBuilder
from hotloop.quantization import UnquantizedMethod
from tests.models.model_helpers import assert_logprobs_match_logits, create_reference_model


@pytest.mark.parametrize("is_tied", [False, True])
def test_float_head_never_computes_all_logits(tmp_path, is_tied):
    create_reference_model(tie_word_embeddings=is_tied).save_pretrained(tmp_path)
    model = load_model(tmp_path)
    with mock.patch.object(decoder.ops, "token_logprobs", side_effect=AssertionError):
        assert_logprobs_match_logits(model)


def test_int8_head_is_computed_in_row_blocks(tmp_path, monkeypatch):
    create_reference_model(tie_word_embeddings=False).save_pretrained(tmp_path)
    monkeypatch.setattr(LayerBuilder, "get_quant_method", lambda self, *_: self.on_load_method)
    model = load_model(tmp_path, quantization="w8a8")
    assert not isinstance(model.head.quant_method, UnquantizedMethod)
    monkeypatch.setattr(decoder, "_MAX_BLOCK_LOGITS", 2 * model.config.vocab_size)
    with mock.patch.object(model, "logits", wraps=model.logits) as logits:
        assert_logprobs_match_logits(model)
    assert [len(call.args[0]) for call in logits.call_args_list] == [2, 2, 1, 5]
