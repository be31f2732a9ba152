from expecttest import Expect

SCHEMAS = Expect("""\
hotloop::head_linear(Tensor x, Tensor weight, bool settled=False) -> Tensor
hotloop::mla_write_kv(Tensor q, Tensor kv, Tensor key_weight, Tensor norm_weight, Tensor positions, Tensor cos_sin, Tensor(a6!) cache, Tensor slots, Tensor? cache_scale=None, SymInt? layer=None, Tensor(a10!)? saturated=None, float eps=9.9999999999999995e-07, bool settled=False) -> Tensor
""")
