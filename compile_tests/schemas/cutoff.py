from expecttest import Expect

SCHEMAS = Expect("""\
hotloop::find_cutoff(Tensor logits, Tensor temperature, Tensor? top_k=None, Tensor? top_p=None, Tensor? min_p=None) -> (Tensor, Tensor)
""")
