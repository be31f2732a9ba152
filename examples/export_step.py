"""Export a decode step with its KV write, attention and sampling, and load it again."""

import io

import torch
from toy_model import DEVICE, PAGE_SIZE, ToyModel, create_cache

from hotloop import ops


class DecodeStep(ToyModel):
    def forward(self, token_ids, slots, block_table, seq_lens, seeds):
        logits = super().forward(token_ids, slots, block_table, seq_lens)
        return ops.sample(logits, 0.8, seeds, seq_lens, top_p=0.9)


def create_first_step_inputs(batch_size):
    """Sequence i has one token, in page i."""
    indices = torch.arange(batch_size, device=DEVICE)
    token_ids = indices + 1
    slots = indices * PAGE_SIZE
    block_table = indices[:, None].clone()
    seq_lens = torch.ones_like(indices)
    seeds = indices + 100
    return token_ids, slots, block_table, seq_lens, seeds


step = DecodeStep(create_cache(8), create_cache(8))
dynamic_shapes = [{0: torch.export.Dim("batch", min=2, max=8)}] * 5
file = io.BytesIO()  # or a path that ends in .pt2
program = torch.export.export(step, create_first_step_inputs(3), dynamic_shapes=dynamic_shapes)
torch.export.save(program, file)

# A process that loads the program needs `import hotloop.ops`, but not the model's code.
file.seek(0)
loaded_step = torch.export.load(file).module()
tokens = loaded_step(*create_first_step_inputs(6))
print(tokens.tolist())
