from expecttest import Expect

SCHEMAS = Expect("""\
hotloop::add_rms_norm(Tensor x, Tensor residual, Tensor weight, float eps=9.9999999999999995e-07) -> (Tensor, Tensor)
hotloop::fused_linear(Tensor x, Tensor[] weights, Tensor[]? biases=None, ScalarType? out_dtype=None, Tensor? norm_weight=None, float eps=9.9999999999999995e-07, bool gated=False, Tensor? residual=None, bool settled=False) -> Tensor
hotloop::linear(Tensor x, Tensor weight, Tensor? bias=None, ScalarType? out_dtype=None) -> Tensor
hotloop::rms_norm(Tensor x, Tensor weight, float eps=9.9999999999999995e-07) -> Tensor
hotloop::rope(Tensor q, Tensor k, Tensor positions, Tensor cos_sin, bool interleaved=False) -> (Tensor, Tensor)
hotloop::rope_write_kv(Tensor q, Tensor k, Tensor v, Tensor positions, Tensor cos_sin, Tensor(a5!) k_cache, Tensor(a6!)? v_cache, Tensor slots, Tensor? k_scale=None, Tensor? v_scale=None, SymInt? layer=None, Tensor(a11!)? saturated=None, Tensor? q_weight=None, Tensor? k_weight=None, float eps=9.9999999999999995e-07, bool interleaved=False) -> Tensor
hotloop::silu_and_mul(Tensor x) -> Tensor
""")
