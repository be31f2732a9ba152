from expecttest import Expect

SCHEMAS = Expect("""\
hotloop::gather_pages(Tensor[] k_layers, Tensor[]? v_layers, Tensor first_slots, Tensor(a3!) k_pages, Tensor(a4!)? v_pages, Tensor? page_indices=None) -> ()
hotloop::scatter_pages(Tensor(a0!)[] k_layers, Tensor(a1!)[]? v_layers, Tensor first_slots, Tensor k_pages, Tensor? v_pages, Tensor? page_indices=None) -> ()
hotloop::write_kv(Tensor k, Tensor? v, Tensor(a2!) k_cache, Tensor(a3!)? v_cache, Tensor slots, Tensor? k_scale=None, Tensor? v_scale=None, SymInt? layer=None, Tensor(a8!)? saturated=None) -> ()
""")
