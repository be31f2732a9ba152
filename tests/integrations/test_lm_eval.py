"""`HotloopLM` gives the results of lm-eval's `hf` model."""

import functools
import json
import sys

import datasets
import lm_eval
import pytest
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager
from safetensors.torch import load_file

from hotloop.integrations import lm_eval as integration
from hotloop.integrations.lm_eval import HotloopLM
from tests.models.model_helpers import edit_json, edit_tensors
from tests.text.tiny_tokenizers import get_tokenizer, save_checkpoint

MAX_LENGTH = 48
DOCUMENTS = [
    dict(question="a b", choices=["a", "b", "ab é", "潮 b"], answer=2),
    dict(question="", choices=["b a", "a"], answer=0),
    dict(question="<s>ab ", choices=["</s>", "b</s>"], answer=1),
    dict(question="longer than the context: " * 5, choices=["a", "yes, it is"], answer=1),
]
TASK_SETTINGS = {
    "choice": dict(output_type="multiple_choice", doc_to_choice="choices", doc_to_target="answer"),
    "perplexity": dict(output_type="loglikelihood_rolling", doc_to_target="{{question}}."),
    "generation": dict(
        output_type="generate_until",
        doc_to_text="{{question}}:",
        doc_to_target="{{choices[answer]}}",
        generation_kwargs=dict(until=["\n", *"abcdefgh"], max_gen_toks=10, do_sample=False),
    ),
}


@pytest.fixture(scope="module", params=["byte_fallback"])
def model_directory(request, tmp_path_factory):
    directory = save_checkpoint(tmp_path_factory.mktemp("model"), request.param)
    edit_json(directory / "generation_config.json", repetition_penalty=1.5)
    if request.param == "byte_fallback":
        # Generate valid UTF-8: this tokenizer decodes a whole run of bytes with an invalid one as
        # replacement characters, which hides a stop string in it from the `hf` model.
        byte_tokens = [f"<0x{byte:02X}>" for byte in range(128, 256)]
        head = load_file(directory / "model.safetensors")["lm_head.weight"].clone()
        head[get_tokenizer(request.param).convert_tokens_to_ids(byte_tokens)] *= 0.01
        edit_tensors(directory, {"lm_head.weight": head})
    return str(directory)


@pytest.fixture(scope="module")
def model(model_directory):
    model = HotloopLM(model_directory, device="cpu", max_length=MAX_LENGTH, max_batch_size=4)
    with model.llm:
        yield model


@pytest.fixture(scope="module")
def hf_model(model_directory):
    return get_model("hf")(model_directory, device="cpu", max_length=MAX_LENGTH)


@pytest.fixture
def task_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    # Listing the installed packages and indexing the built-in tasks each take seconds.
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
    index_local_tasks = functools.partialmethod(TaskManager.__init__, include_defaults=False)
    monkeypatch.setattr(TaskManager, "__init__", index_local_tasks)
    data_path = tmp_path / "documents.jsonl"
    data_path.write_text("\n".join(map(json.dumps, DOCUMENTS)))
    for name, settings in TASK_SETTINGS.items():
        config = dict(
            task=name,
            dataset_path="json",
            dataset_kwargs=dict(data_files=dict(test=str(data_path)), cache_dir=str(tmp_path)),
            test_split="test",
            doc_to_text="{{question}}",
        )
        (tmp_path / f"{name}.yaml").write_text(json.dumps(config | settings))
    return tmp_path


def create_requests(request_type, *all_arguments):
    return [Instance(request_type, {}, arguments, 0) for arguments in all_arguments]


def get_responses(samples):
    return [response for sample in samples for (response,) in sample["resps"]]


def assert_scores_match(actual, expected):
    assert [score[0] for score in actual] == pytest.approx([s[0] for s in expected], abs=1e-3)
    assert [score[1] for score in actual] == [score[1] for score in expected]


@pytest.mark.parametrize("model_directory", ["byte_fallback", "byte_level"], indirect=True)
@pytest.mark.parametrize("apply_chat_template", [False, True])
def test_local_tasks_match_hf(model, hf_model, task_directory, apply_chat_template, monkeypatch):
    monkeypatch.setattr(integration, "_REQUESTS_PER_CALL", 5)
    actual, expected = (
        lm_eval.simple_evaluate(
            evaluated_model,
            tasks=list(TASK_SETTINGS),
            task_manager=TaskManager(include_path=task_directory),
            apply_chat_template=apply_chat_template,
            bootstrap_iters=0,
        )["samples"]
        for evaluated_model in (model, hf_model)
    )
    assert_scores_match(get_responses(actual["choice"]), get_responses(expected["choice"]))
    expected_totals = get_responses(expected["perplexity"])
    assert get_responses(actual["perplexity"]) == pytest.approx(expected_totals, abs=1e-3)
    expected_texts = get_responses(expected["generation"])
    assert get_responses(actual["generation"]) == expected_texts
    assert any(expected_texts)


def test_is_greedy_needs_every_token_to_be_the_argmax(model, hf_model):
    context_ids = model.tok_encode("a b")
    greedy_params = integration.SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
    first, second, third = model.llm.generate([context_ids], greedy_params)[0].token_ids
    continuations = [first], [first, second, third], [first, second ^ 1], [first ^ 1]
    requests = [(("", str(ids)), context_ids, ids) for ids in continuations]
    scores = model._loglikelihood_tokens(requests)
    assert [is_greedy for _, is_greedy in scores] == [True, True, False, False]
    assert_scores_match(scores, hf_model._loglikelihood_tokens(requests))


def test_default_max_length_scores_every_token_of_a_long_text(model_directory):
    requests = create_requests("loglikelihood_rolling", ("0123456789" * 30,), ("",))
    model = HotloopLM(model_directory, device="cpu", add_bos_token=False)
    with model.llm:
        actual = model.loglikelihood_rolling(requests)
    hf_model = get_model("hf")(model_directory, device="cpu", max_length=127, add_bos_token=False)
    assert actual == pytest.approx(hf_model.loglikelihood_rolling(requests), abs=1e-3)


def test_repeated_sampling_requests_differ(model):
    options = dict(do_sample=True, temperature=2.0, max_gen_toks=20, regex=r"\d{16}", num_beams=1)
    texts = model.generate_until(create_requests("generate_until", *[("a", options)] * 3))
    assert len(set(texts)) == 3


def test_stop_strings_apply_after_the_reasoning(model, monkeypatch):
    options = dict(until=[], max_gen_toks=20, regex="a b;ab a")
    monkeypatch.setattr(model, "_think_end_token", ";")
    requests = create_requests("generate_until", ("a", options | dict(until=[" "])))
    assert model.generate_until(requests) == ["ab"]


def test_interrupted_run_keeps_finished_results_in_the_cache(model, tmp_path, monkeypatch):
    monkeypatch.setattr(integration, "_REQUESTS_PER_CALL", 1)
    monkeypatch.setattr(model, "cache_hook", model.cache_hook)
    requests = create_requests("loglikelihood", ("a", " b"), ("b", " a"))
    expected = model.loglikelihood(requests)
    caching_model = CachingLM(model, str(tmp_path / "cache.db"))
    generate = model.llm.generate

    def generate_once(*args, **kwargs):
        monkeypatch.setattr(model.llm, "generate", None)
        return generate(*args, **kwargs)

    monkeypatch.setattr(model.llm, "generate", generate_once)
    with caching_model.dbdict:
        with pytest.raises(TypeError, match="not callable"):
            caching_model.loglikelihood(requests)
        assert_scores_match(caching_model.loglikelihood(requests[:1]), expected[:1])


@pytest.mark.parametrize(
    ("request_type", "arguments", "message"),
    [
        ("loglikelihood", ("a", "0" * 49), "continuation's token count must be from 1 to 48"),
        ("generate_until", ("a", dict(max_gen_toks=48)), "max_gen_toks, with max_length=48"),
        ("generate_until", ("a", dict(max_gen_toks=4, num_beams=2)), "unsupported.*num_beams"),
    ],
)
def test_invalid_request_is_named(model, request_type, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(model, request_type)(create_requests(request_type, arguments))


def test_max_length_above_the_engine_limit_is_rejected(model_directory):
    with pytest.raises(ValueError, match="max_length must be from 1 to 64, not 65"):
        HotloopLM(model_directory, device="cpu", kv_cache_tokens=64, max_length=65)


def test_command_line_selects_the_model_by_name(model_directory, task_directory, monkeypatch):
    arguments = {
        "--model": "hotloop",
        "--model_args": f"pretrained={model_directory},graph_mode=eager,kv_cache_tokens=256",
        "--tasks": task_directory / "choice.yaml",
        "--batch_size": "auto",
        "--max_batch_size": 8,
        "--output_path": task_directory / "output",
    }
    monkeypatch.setattr(sys, "argv", ["lm-eval", *(f"{k}={v}" for k, v in arguments.items())])
    integration.cli_evaluate()
    (results_path,) = task_directory.glob("output/*/results*.json")
    assert 0 <= json.loads(results_path.read_text())["results"]["choice"]["acc,none"] <= 1
