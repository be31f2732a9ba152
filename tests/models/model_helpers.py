"""Small transformers models, and paged forward passes to compare with their logits."""

import copy
import itertools
import json

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from hotloop.cache import KVPool
from hotloop.models import Batch

TINY = dict(
    vocab_size=96,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=64,
)
DEEPSEEK = dict(
    num_hidden_layers=3,
    num_key_value_heads=4,
    first_k_dense_replace=1,
    q_lora_rank=None,
    kv_lora_rank=32,
    qk_nope_head_dim=12,
    qk_rope_head_dim=8,
    v_head_dim=20,
    n_routed_experts=8,
    num_experts_per_tok=3,
    moe_intermediate_size=24,
)
MISTRAL = dict(head_dim=16, sliding_window=5)
QWEN3_MOE = dict(
    head_dim=16,
    mlp_only_layers=[0],
    num_experts=8,
    num_experts_per_tok=3,
    moe_intermediate_size=24,
    norm_topk_prob=True,
)
# New tokens per sequence in each step: a prefill, a prefill chunk beside decodes, then decodes.
STEPS = [(9, 1, 5), (1, 1, 14), (1, 1, 1), (1, 1, 1)]
SHORT_STEPS = [(7, 2), (1, 1)]


def create_reference_model(model_type="qwen3", seed=0, **settings):
    """Return a transformers model in which every weight, norm and bias affects the logits."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(TINY | settings))
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.normal_(1.0 if "norm" in name else 0.0, 0.2)
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_tensors(path, tensors):
    """Replace the file instead of truncating it, because `tensors` may be mapped from it."""
    temporary_path = path.with_suffix(".tmp")
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, temporary_path)
    temporary_path.replace(path)


def edit_tensors(directory, changes):
    """Set tensors in model.safetensors. A value of None removes the tensor."""
    path = directory / "model.safetensors"
    tensors = load_file(path) | changes
    save_tensors(path, {name: tensor for name, tensor in tensors.items() if tensor is not None})


def bind_pool(model, pages=32, page_size=4, dtype=None):
    config = model.config
    pool = KVPool(
        config.layers,
        pages,
        page_size,
        config.kv_heads,
        config.head_size,
        dtype or config.dtype,
        model.device,
        latent=config.latent,
    )
    model.bind(pool)
    return pool


def create_batch(caches, chunks, device, padding=0):
    """Append `chunks` to `caches`, and add `padding` tokens and sequences to the batch."""
    positions = []
    slots = []
    for cache, chunk in zip(caches, chunks, strict=True):
        positions += range(len(cache), len(cache) + len(chunk))
        slots += cache.append(len(chunk))
        cache.commit()
    max_pages = caches[0].pool.pages
    block_table = [cache.pages + [0] * (max_pages - len(cache.pages)) for cache in caches]
    zeros = [0] * padding
    query_lengths = [len(chunk) for chunk in chunks] + zeros

    def create_tensor(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    return Batch(
        token_ids=create_tensor(list(itertools.chain.from_iterable(chunks)) + zeros),
        positions=create_tensor(positions + zeros),
        slots=create_tensor(slots + [-1] * padding),
        block_table=create_tensor(block_table + [[0] * max_pages] * padding),
        seq_lens=create_tensor([len(cache) for cache in caches] + zeros),
        query_starts=create_tensor(list(itertools.accumulate(query_lengths, initial=0))),
        decode_only=all(len(chunk) == 1 for chunk in chunks),
    )


def create_sequences(vocab_size, steps=STEPS):
    generator = torch.Generator().manual_seed(0)
    lengths = map(sum, zip(*steps, strict=True))
    return [torch.randint(vocab_size, (n,), generator=generator).tolist() for n in lengths]


def compute_paged_logits(model, steps=STEPS, pool=None, forward=None, padding=1):
    """Return the logits after each step, as [steps, sequences, V]."""
    pool = pool or bind_pool(model)
    forward = model if forward is None else forward
    sequences = create_sequences(model.config.vocab_size, steps)
    caches = [pool.new_sequence() for _ in sequences]
    step_logits = []
    for token_counts in steps:
        chunks = [
            sequence[len(cache) : len(cache) + token_count]
            for sequence, cache, token_count in zip(sequences, caches, token_counts, strict=True)
        ]
        logits = forward(create_batch(caches, chunks, model.device, padding))
        step_logits.append(logits[: len(sequences)].clone())
    for cache in caches:
        cache.free()
    return torch.stack(step_logits)


@torch.no_grad()
def compute_reference_logits(reference, steps=STEPS):
    """Return the expected `compute_paged_logits`, from one transformers pass per sequence."""
    last_positions = torch.tensor(steps).cumsum(0).T - 1
    sequences = create_sequences(reference.config.vocab_size, steps)
    sequence_logits = [
        reference(torch.tensor([sequence], device=reference.device)).logits[0, positions].float()
        for sequence, positions in zip(sequences, last_positions, strict=True)
    ]
    return torch.stack(sequence_logits, 1)


def assert_logits_match(model, reference, steps=SHORT_STEPS):
    actual = compute_paged_logits(model, steps).cpu()
    torch.testing.assert_close(
        actual, compute_reference_logits(reference, steps), atol=1e-4, rtol=0
    )


def assert_logprobs_match_logits(model):
    """Check `compute_logprobs` on five rows, which are the same on every rank."""
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(5, model.config.hidden_size, generator=generator).to(model.device)
    token_ids = torch.randint(model.config.vocab_size, (5,), generator=generator).to(model.device)
    actual = model.compute_logprobs(hidden, token_ids, 2)
    logprobs = model.logits(hidden).log_softmax(1)
    expected_ids = torch.cat([token_ids[:, None], logprobs.topk(2).indices], 1)
    expected_logprobs = logprobs.gather(1, expected_ids)
    assert torch.equal(actual.token_ids, expected_ids)
    assert torch.equal(actual.ranks, (logprobs > expected_logprobs[:, :1]).sum(1))
    torch.testing.assert_close(actual.logprobs, expected_logprobs)


def assert_parameters_equal(actual_model, expected_model):
    torch.testing.assert_close(
        actual_model.state_dict(), expected_model.state_dict(), atol=0, rtol=0
    )


def drop_kv_writes(layer):
    """Inject a fault: `layer` receives only padding slots. Return the hook's context manager."""

    def replace_slots(module, args):
        hidden, batch = args
        return hidden, batch._replace(slots=torch.full_like(batch.slots, -1))

    return layer.register_forward_pre_hook(replace_slots)


def add_lora_adapter(model, adapter_name="default", **options):
    """Return a PEFT model with one more adapter, all of whose parameters affect the logits."""
    import peft

    defaults = dict(r=4, lora_alpha=6, target_modules=["q_proj", "v_proj", "down_proj"])
    config = peft.LoraConfig(**defaults | options)
    if isinstance(model, peft.PeftModel):
        model.add_adapter(adapter_name, config)
    else:
        model = peft.get_peft_model(model, config, adapter_name)
    for name, parameter in model.named_parameters():
        if adapter_name in name.split("."):
            parameter.detach().add_(torch.randn_like(parameter), alpha=0.1)
    return model.eval()


def create_word_tokenizer(token_count):
    """Return a tokenizer whose token `i` is the word `w{i}`. Token 0 is EOS and padding."""
    vocabulary = {f"w{token_id}": token_id for token_id in range(token_count)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w1"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="w0", pad_token="w0"
    )
