from expecttest import Expect

SCHEMAS = Expect("""\
hotloop::apply_temperature(Tensor logits, Tensor temperature) -> Tensor
hotloop::apply_top_k_top_p(Tensor logits, Tensor? top_k, Tensor? top_p) -> Tensor
hotloop::gumbel_sample(Tensor probs, Tensor temperature, Tensor seeds, Tensor positions) -> Tensor
hotloop::linear_logprobs(Tensor hidden, Tensor weight, Tensor tokens, SymInt num_logprobs=0) -> (Tensor, Tensor, Tensor, Tensor)
hotloop::sample(Tensor logits, Tensor temperature, Tensor seeds, Tensor positions, Tensor? top_k=None, Tensor? top_p=None, Tensor? min_p=None) -> Tensor
hotloop::sample_with_logprobs(Tensor logits, Tensor temperature, Tensor seeds, Tensor positions, Tensor? top_k=None, Tensor? top_p=None, Tensor? min_p=None, SymInt num_logprobs=0, str mode="processed") -> (Tensor, Tensor, Tensor, Tensor)
hotloop::token_logprobs(Tensor logits, Tensor tokens, Tensor temperature, Tensor? top_k=None, Tensor? top_p=None, Tensor? min_p=None, SymInt num_logprobs=0, str mode="processed") -> (Tensor, Tensor, Tensor, Tensor)
""")
