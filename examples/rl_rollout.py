"""Sample groups of rollouts with `LLM`, take a policy gradient step, and load the new weights.

The trainer must normalize over the tokens that the sampler kept, or the importance ratios are wrong
from the first step. Applying top-p to its own logits can drop a sampled token, whose logprob is
then -inf, so it uses the sampler's cutoff instead. Needs the `models` extra.
"""

import torch
from transformers import AutoModelForCausalLM

from hotloop import LLM, SamplingParams

MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GROUP_SIZE = 2
TEMPERATURE = 0.8
CLIP_RANGE = 0.2


def compute_logprobs(logits, rollout):
    """Return the logprob of each sampled token, from the trainer's `logits` [tokens, V]."""
    sampled_ids = torch.tensor(rollout.token_ids, device=DEVICE)[:, None]
    cutoff_ids = torch.tensor(rollout.cutoff_token_ids, device=DEVICE)[:, None]
    cutoff_logits = torch.tensor(rollout.cutoff_logits, device=DEVICE)[:, None]
    vocab_ids = torch.arange(logits.shape[1], device=DEVICE)
    logits = logits.float()
    # The sampler's order is by descending logit, with ties by ascending id.
    is_kept = (logits > cutoff_logits) | ((logits == cutoff_logits) & (vocab_ids <= cutoff_ids))
    # The sampler kept these two, even if rounding puts them below the cutoff here.
    is_kept |= (vocab_ids == sampled_ids) | (vocab_ids == cutoff_ids)
    logprobs = (logits / TEMPERATURE).masked_fill(~is_kept, -torch.inf).log_softmax(1)
    return logprobs.gather(1, sampled_ids)[:, 0]


def compute_loss(logprobs, rollout, advantage):
    """Return the clipped policy gradient loss of PPO and GRPO."""
    ratios = (logprobs - torch.tensor(rollout.logprobs, device=DEVICE)).exp()
    clipped_ratios = ratios.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE)
    return -torch.minimum(ratios * advantage, clipped_ratios * advantage).mean()


trainer = AutoModelForCausalLM.from_pretrained(MODEL_ID, dtype=torch.float32).to(DEVICE)
optimizer = torch.optim.SGD(trainer.parameters(), lr=1e-2)
params = SamplingParams(
    n=GROUP_SIZE,
    temperature=TEMPERATURE,
    top_k=40,
    top_p=0.9,
    max_tokens=8,
    logprobs=0,
    logprobs_mode="processed",
)
logprob_errors = []

with LLM(MODEL_ID, dtype="float32", max_batch_size=GROUP_SIZE, max_model_len=64, seed=0) as llm:
    for update in range(2):
        rollouts = llm.generate("A haiku about the sea:", params)
        llm.sleep(level=2)  # the trainer gets the memory of the weights and the KV pool

        # The reward is the length in characters, relative to the mean of the group.
        rewards = torch.tensor([len(rollout.text) / 10 for rollout in rollouts])
        advantages = (rewards - rewards.mean()).tolist()
        for rollout, advantage in zip(rollouts, advantages, strict=True):
            input_ids = torch.tensor(rollout.prompt_token_ids + rollout.token_ids, device=DEVICE)
            logits = trainer(input_ids[None, :-1]).logits[0, -len(rollout.token_ids) :]
            logprobs = compute_logprobs(logits, rollout)
            compute_loss(logprobs, rollout, advantage).backward()

            differences = logprobs.detach().cpu() - torch.tensor(rollout.logprobs)
            logprob_errors.append(differences.abs().max().item())
            print(f"update {update}: {rollout.text!r}, logprobs differ by {logprob_errors[-1]:.1e}")
        optimizer.step()
        optimizer.zero_grad()

        llm.wake_up()
        llm.load_weights(trainer)
