"""TRL's `GRPOTrainer` trains a tiny model on rollouts from `create_rollout_func`."""

import datasets
import peft
import pytest
import torch
import transformers
import trl

from hotloop import LLM, SamplingParams
from hotloop.integrations.trl import create_rollout_func
from tests.engine.helpers import get_core
from tests.models.model_helpers import TINY, create_reference_model, create_word_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:You are using `rollout_func`")

TEXT_PROMPTS = ["w5 w6 w7", "w8 w9"]
CHAT_PROMPTS = [[dict(role="user", content=text)] for text in TEXT_PROMPTS]
CHAT_TEMPLATE = (
    "{% for message in messages %}w2 {{ message.content }} w0 {% endfor %}"
    "{% if add_generation_prompt %}{{ reply_word | default('w3') }}{% endif %}"
)
GENERATION_COUNT = 3
MAX_TOKENS = 4


@pytest.fixture
def llm(tmp_path):
    """An LLM with other weights than the trainer's, and another EOS token."""
    create_reference_model(seed=1, head_dim=8, eos_token_id=95).save_pretrained(tmp_path / "llm")
    with LLM(tmp_path / "llm", device="cpu", kv_cache_tokens=256) as llm:
        yield llm


def assert_memory_is_released(llm):
    assert not get_core(llm).pool.k[0].any()
    assert not llm.model.embedding.any()
    with pytest.raises(RuntimeError, match="asleep"):
        llm.generate([[5]])


def compute_rewards(completion_ids, **_):
    return [sum(token_ids) / 100 for token_ids in completion_ids]


def create_trainer(tmp_path, rollout_func, prompts=TEXT_PROMPTS, peft_config=None, **options):
    create_reference_model(head_dim=8).save_pretrained(tmp_path / "policy")
    tokenizer = create_word_tokenizer(TINY["vocab_size"])
    tokenizer.chat_template = CHAT_TEMPLATE
    defaults = dict(
        max_steps=3,
        learning_rate=0.02,
        per_device_train_batch_size=2 * GENERATION_COUNT,
        num_generations=GENERATION_COUNT,
        max_completion_length=MAX_TOKENS,
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    return trl.GRPOTrainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "policy"),
        reward_funcs=compute_rewards,
        args=trl.GRPOConfig(output_dir=str(tmp_path / "output"), **defaults | options),
        train_dataset=datasets.Dataset.from_dict(dict(prompt=prompts)),
        processing_class=tokenizer,
        peft_config=peft_config,
        rollout_func=rollout_func,
    )


@torch.no_grad()
def compute_logprobs(model, prompt_ids, completion_ids, temperature, top_k):
    logits = model(torch.tensor([prompt_ids + completion_ids])).logits[0, len(prompt_ids) - 1 : -1]
    logits[logits < logits.topk(top_k).values[:, -1:]] = -torch.inf
    return (logits / temperature).log_softmax(1)[range(len(logits)), completion_ids]


@pytest.mark.parametrize(
    ("prompts", "expected_prompt_ids", "peft_config"),
    [
        (TEXT_PROMPTS, [[5, 6, 7], [8, 9]], None),
        (
            CHAT_PROMPTS,
            [[2, 5, 6, 7, 0, 4], [2, 8, 9, 0, 4]],
            peft.LoraConfig(target_modules=["v_proj", "down_proj"]),
        ),
    ],
    ids=["text", "chat_lora"],
)
def test_rollouts_follow_the_weights_and_settings_of_each_step(
    llm, tmp_path, prompts, expected_prompt_ids, peft_config
):
    sampling_options = dict(temperature=0.7, top_k=20)
    generate_rollouts = create_rollout_func(llm)
    probe_logprobs = {}

    def check_rollouts(batch, trainer):
        output = generate_rollouts(batch, trainer)
        assert_memory_is_released(llm)
        assert len(batch) == len(prompts) * GENERATION_COUNT
        assert output["prompt_ids"] == [
            expected_prompt_ids[prompts.index(entry)] for entry in batch
        ]
        assert len(set(map(tuple, output["completion_ids"]))) > len(prompts)
        for prompt_ids, completion_ids, logprobs in zip(*output.values(), strict=True):
            assert len(completion_ids) == MAX_TOKENS or completion_ids[-1] == 0
            expected = compute_logprobs(
                trainer.model, prompt_ids, completion_ids, **sampling_options
            )
            torch.testing.assert_close(torch.tensor(logprobs), expected, atol=1e-4, rtol=0)
        probe = compute_logprobs(trainer.model, [5], [6, 7, 8], 1, TINY["vocab_size"])
        probe_logprobs[trainer.state.global_step] = probe
        return output

    options = dict(chat_template_kwargs=dict(reply_word="w4"), **sampling_options)
    create_trainer(tmp_path, check_rollouts, prompts, peft_config, **options).train()
    assert list(probe_logprobs) == [0, 1, 2]
    for step in 1, 2:  # stale weights would have exceeded the tolerance
        assert (probe_logprobs[step] - probe_logprobs[step - 1]).abs().max() > 1e-2


def test_the_seed_and_the_eos_tokens_are_those_of_the_trainer(llm, tmp_path):
    generate_rollouts = create_rollout_func(llm, sleep=False)
    eos_token_ids = list(range(48))
    generation_kwargs = dict(eos_token_id=eos_token_ids, max_new_tokens=30)
    trainer = create_trainer(tmp_path, generate_rollouts, generation_kwargs=generation_kwargs)
    prompts = [TEXT_PROMPTS[index] for index in (0, 0, 1, 0)]
    outputs = []
    for seed in 0, 0, 1:
        transformers.set_seed(seed)
        outputs.append(generate_rollouts(prompts, trainer))
    assert llm.generate([[5]], SamplingParams(max_tokens=1))[0].token_ids
    assert outputs[0] == outputs[1] != outputs[2]
    assert outputs[0]["prompt_ids"] == [[5, 6, 7], [5, 6, 7], [8, 9], [5, 6, 7]]
    for *token_ids, last_token_id in outputs[0]["completion_ids"]:
        assert last_token_id in eos_token_ids
        assert set(token_ids).isdisjoint(eos_token_ids)


def test_unsupported_settings_are_rejected_by_name(llm, tmp_path):
    generate_rollouts = create_rollout_func(llm)
    trainer = create_trainer(tmp_path, generate_rollouts, generation_kwargs=dict(typical_p=0.5))
    with pytest.raises(ValueError, match=r"typical_p=0\.5"):
        trainer.train()
    trainer.tools = [compute_rewards]
    with pytest.raises(ValueError, match="tools"):
        generate_rollouts(TEXT_PROMPTS, trainer)


def test_a_failed_rollout_raises(llm, tmp_path):
    def raise_error(*_):
        raise RuntimeError("injected fault")

    trainer = create_trainer(tmp_path, create_rollout_func(llm))
    llm.model.layers[0].register_forward_pre_hook(raise_error)
    with pytest.raises(RuntimeError, match=r"finish_reason='error'.*injected fault"):
        trainer.train()
    assert_memory_is_released(llm)
