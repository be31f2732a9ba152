"""Sample JSON that matches a schema, with llguidance's token bitmask.

Needs the `models` extra and `pip install llguidance`. xgrammar's bitmask has the same layout.
"""

import llguidance.hf
import llguidance.torch
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hotloop import ops

MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SCHEMA = {
    "type": "object",
    "properties": {
        "animal": {"enum": ["cat", "spider", "parrot"]},
        "legs": {"type": "integer", "minimum": 0, "maximum": 8},
    },
    "required": ["animal", "legs"],
    "additionalProperties": False,
}

tokenizer = AutoTokenizer.from_pretrained(MODEL_ID)
model = AutoModelForCausalLM.from_pretrained(MODEL_ID, dtype=torch.float32).to(DEVICE)
grammar = llguidance.LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False})
matcher = llguidance.LLMatcher(llguidance.hf.from_tokenizer(tokenizer), grammar)
bitmask = llguidance.torch.allocate_token_bitmask(1, model.config.vocab_size)

input_ids = tokenizer("An animal, as JSON: ", return_tensors="pt").input_ids.to(DEVICE)
output_ids = []
while not matcher.is_stopped():
    with torch.no_grad():
        logits = model(input_ids).logits[:, -1]
    llguidance.torch.fill_next_token_bitmask(matcher, bitmask)
    masked_logits = ops.apply_token_bitmask(logits, bitmask.to(DEVICE))
    token = ops.sample(masked_logits, temperature=0.8, seeds=7, positions=len(output_ids))
    input_ids = torch.cat([input_ids, token[None]], 1)
    output_ids.append(token.item())
    matcher.consume_token(output_ids[-1])

text = tokenizer.decode(output_ids, skip_special_tokens=True)
print(text)
