from expecttest import Expect

SCHEMAS = Expect("""\
hotloop::apply_sparse_processors(Tensor(a0!) logits, Tensor state_indices, Tensor(a2!) entry_counts, Tensor(a3!) token_ids, Tensor(a4!) saved_logits, Tensor(a5!) occurrences, Tensor(a6!) biases, Tensor new_tokens, Tensor repetition, Tensor presence, Tensor frequency) -> ()
hotloop::swap_sparse_logits(Tensor(a0!) logits, Tensor state_indices, Tensor entry_counts, Tensor token_ids, Tensor(a4!) saved_logits) -> ()
""")
