from expecttest import Expect

SCHEMAS = Expect("""\
hotloop_views::copy(Tensor tensor) -> Tensor
hotloop_views::hotloop_apply_sparse_processors(Tensor(z!)[] bases, str forms, SymInt[] geometry, Tensor state_indices, Tensor new_tokens, Tensor repetition, Tensor presence, Tensor frequency, *, Tensor[]? aliased_bases=None) -> ()
hotloop_views::hotloop_gather_pages(Tensor(z!)[] bases, str forms, SymInt[] geometry, Tensor[] k_layers, Tensor[]? v_layers, Tensor first_slots, Tensor? page_indices=None, *, Tensor[]? aliased_bases=None) -> ()
hotloop_views::hotloop_mla_write_kv(Tensor(z!)[] bases, str forms, SymInt[] geometry, Tensor q, Tensor kv, Tensor key_weight, Tensor norm_weight, Tensor positions, Tensor cos_sin, Tensor slots, Tensor? cache_scale=None, SymInt? layer=None, float eps=9.9999999999999995e-07, bool settled=False, *, Tensor[]? aliased_bases=None) -> Tensor
hotloop_views::hotloop_rope_write_kv(Tensor(z!)[] bases, str forms, SymInt[] geometry, Tensor q, Tensor k, Tensor v, Tensor positions, Tensor cos_sin, Tensor slots, Tensor? k_scale=None, Tensor? v_scale=None, SymInt? layer=None, Tensor? q_weight=None, Tensor? k_weight=None, float eps=9.9999999999999995e-07, bool interleaved=False, *, Tensor[]? aliased_bases=None) -> Tensor
hotloop_views::hotloop_scatter_pages(Tensor(z!)[] bases, str forms, SymInt[] geometry, Tensor first_slots, Tensor k_pages, Tensor? v_pages, Tensor? page_indices=None, *, Tensor[]? aliased_bases=None) -> ()
hotloop_views::hotloop_swap_sparse_logits(Tensor(z!)[] bases, str forms, SymInt[] geometry, Tensor state_indices, Tensor entry_counts, Tensor token_ids, *, Tensor[]? aliased_bases=None) -> ()
hotloop_views::hotloop_write_kv(Tensor(z!)[] bases, str forms, SymInt[] geometry, Tensor k, Tensor? v, Tensor slots, Tensor? k_scale=None, Tensor? v_scale=None, SymInt? layer=None, *, Tensor[]? aliased_bases=None) -> ()
hotloop_views::touch(Tensor(a!) tensor, Tensor? after=None) -> ()
""")
