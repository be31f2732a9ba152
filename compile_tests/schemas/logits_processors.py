from expecttest import Expect

SCHEMAS = Expect("""\
hotloop::apply_logit_bias(Tensor logits, Tensor token_ids, Tensor biases) -> Tensor
hotloop::apply_penalties(Tensor logits, Tensor history, Tensor prompt_lens, Tensor history_lens, Tensor repetition, Tensor presence, Tensor frequency) -> Tensor
hotloop::apply_token_bitmask(Tensor logits, Tensor bitmask) -> Tensor
""")
