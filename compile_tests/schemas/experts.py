from expecttest import Expect

SCHEMAS = Expect("""\
hotloop::combine_experts(Tensor y, Tensor weights, Tensor? residual=None) -> Tensor
hotloop::expert_linear(Tensor x, Tensor ids, Tensor weight, bool gated=False, Tensor? weight_scale=None, Tensor? input_scale=None, Tensor? input_offset=None, Tensor? int_bias=None, float levels=127., Tensor? norm_weight=None, float eps=9.9999999999999995e-07, bool settled=False) -> Tensor
hotloop::route_experts(Tensor logits, SymInt top_k, Tensor? slots=None, float scale=1., bool renormalize=False, SymInt groups=1, SymInt top_groups=1) -> (Tensor, Tensor)
""")
