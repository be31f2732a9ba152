from expecttest import Expect

SCHEMAS = Expect("""\
hotloop::int8_linear(Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias=None, Tensor? input_scale=None, Tensor? input_offset=None, Tensor? int_bias=None, float levels=127., ScalarType? out_dtype=None, Tensor? norm_weight=None, float eps=9.9999999999999995e-07, bool gated=False, Tensor? residual=None, bool settled=False) -> Tensor
hotloop::quantize_int8(Tensor x, Tensor? input_scale=None, Tensor? input_offset=None, float levels=127.) -> (Tensor, Tensor)
""")
