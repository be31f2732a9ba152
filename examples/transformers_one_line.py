"""A transformers model on hotloop's decode loop. Needs the `models` extra."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hotloop

MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

tokenizer = AutoTokenizer.from_pretrained(MODEL_ID, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(MODEL_ID, dtype=torch.float32).to(DEVICE)
prompts = ["The capital of France is", "One, two,"]
inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(DEVICE)

output_ids = model.generate(**inputs, max_new_tokens=8, custom_generate=hotloop.hf.generate)

texts = tokenizer.batch_decode(output_ids, skip_special_tokens=True)
print(*texts, sep="\n")
