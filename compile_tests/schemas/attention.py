from expecttest import Expect

SCHEMAS = Expect("""\
hotloop::mla_attention(Tensor q, Tensor cache, Tensor block_table, Tensor seq_lens, SymInt value_size, float scale, Tensor? query_starts=None, Tensor? cache_scale=None, SymInt? layer=None) -> Tensor
hotloop::paged_attention(Tensor q, Tensor k_cache, Tensor? v_cache, Tensor block_table, Tensor seq_lens, Tensor? query_starts=None, float? scale=None, Tensor? k_scale=None, Tensor? v_scale=None, SymInt? window=None, SymInt? layer=None) -> Tensor
""")
