"""Command lines from vLLM's manual and the TPU recipes, with a small model, small sizes and a free port."""

import json
import re
import shlex
from contextlib import contextmanager

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests import checkpoints as ck
from tests.chat.toolbox import QUESTION, tool
from tests.engine.distributed.two_hosts import with_devices
from tests.processes import assert_refused, eventually, free_port, jetllama, launched

pytestmark = pytest.mark.slow
SIZES = "--max-num-batched-tokens 32 --max-num-seqs 4 --max-model-len 256"
# Every series that the queries of vLLM 0.36's three Grafana dashboards read.
DASHBOARD_HISTOGRAMS = (
    "e2e_request_latency_seconds inter_token_latency_seconds iteration_tokens_total "
    "request_decode_time_seconds request_generation_tokens request_max_num_generation_tokens "
    "request_prefill_time_seconds request_prompt_tokens request_queue_time_seconds "
    "request_time_per_output_token_seconds time_to_first_token_seconds"
)
DASHBOARD_OTHERS = (
    "generation_tokens_total prompt_tokens_total request_success_total kv_cache_usage_perc "
    "num_requests_running num_requests_waiting"
)


@contextmanager
def vllm_serve(line, key="none"):
    port = free_port()
    arguments = [*shlex.split(line), "--port", port]
    with launched("-m", "jetllama", "serve", *arguments, env=with_devices(2)) as server:
        assert server.wait().url.endswith(f":{port}") and not server.address.endswith(f":{port}")
        server.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0
        )
        yield server


def complete(server, model="any", **options):
    options = {
        "prompt": ck.random_ids(40),
        "max_tokens": 8,
        "extra_body": {"ignore_eos": True},
    } | options
    return server.client.completions.create(model=model, **options)


def series(server):
    text = httpx.get(f"{server.url}/metrics").text
    return [each for family in text_string_to_metric_families(text) for each in family.samples]


def test_the_recipe_for_llama_3(tiny):
    line = f"{tiny} --seed 42 --no-enable-prefix-caching --async-scheduling --gpu-memory-utilization 0.98"
    line += f" --tensor-parallel-size 2 {SIZES}"
    runs = []
    for _ in range(2):
        with vllm_serve(line) as server:
            replies = [complete(server), complete(server)]
            assert not replies[1].usage.prompt_tokens_details.cached_tokens
            assert (
                "on 2 device(s)" in server.log
                and "no effect here: --async-scheduling\n" in server.log
            )
            assert server.client.models.list().data[0].max_model_len == 256
            runs.append([each.choices[0].text for each in replies])
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


def test_the_recipe_for_qwen_3_has_the_series_of_vllms_dashboards(tiny):
    line = f"{tiny} --seed 42 --disable-log-requests --gpu-memory-utilization 0.98 --tensor-parallel-size 2"
    with vllm_serve(f"{line} {SIZES}") as server:
        replies = [complete(server), complete(server, n=3, max_tokens=5)]
        replies.append(complete(server, extra_body={"regex": "a"}))
        found = series(server)
        stream = complete(server, stream=True, max_tokens=200, n=64)
        next(stream)
        stream.close()
        eventually(
            lambda: any(
                each.labels.get("finished_reason") == "abort" and each.value
                for each in series(server)
            )
        )
        unknown = httpx.post(f"{server.url}/v1/chat").json()["error"]["message"]
    assert "POST /v1/chat is not served" in unknown and "POST /v1/chat/completions" in unknown
    named = [each for each in found if each.labels.get("model_name") == str(tiny)]
    values = {each.name.removeprefix("vllm:"): each.value for each in named}
    wanted = [
        f"{name}_{part}"
        for name in DASHBOARD_HISTOGRAMS.split()
        for part in ("bucket", "sum", "count")
    ]
    assert {*wanted, *DASHBOARD_OTHERS.split()} <= values.keys()
    generated = sum(each.usage.completion_tokens for each in replies)
    assert values["generation_tokens_total"] == values["request_generation_tokens_sum"] == generated
    assert values["prompt_tokens_total"] == sum(each.usage.prompt_tokens for each in replies)
    assert (
        values["prefix_cache_hits_total"]
        == sum(each.usage.prompt_tokens_details.cached_tokens for each in replies)
        > 0
    )
    assert values["inter_token_latency_seconds_count"] == generated - 5
    assert values["request_max_num_generation_tokens_sum"] == generated - 2 * 5
    endings = {
        each.labels["finished_reason"]: each.value
        for each in named
        if "finished_reason" in each.labels
    }
    assert endings == {"length": 4, "stop": 1, "abort": 0}
    parts = sum(
        values[f"request_{part}_time_seconds_sum"] for part in ("queue", "prefill", "decode")
    )
    assert values["e2e_request_latency_seconds_sum"] == pytest.approx(parts)
    (cache,) = (each.labels for each in found if each.name == "vllm:cache_config_info")
    assert int(cache["block_size"]) * int(cache["num_gpu_blocks"]) == 4 * 256


def test_the_recipe_for_gemma_4_calls_tools(tiny):
    line = f"{tiny} --max-model-len 2k --tensor-parallel-size 1 --disable_chunked_mm_input"
    with vllm_serve(f"{line} --enable-auto-tool-choice --tool-call-parser gemma4") as server:
        tools = [tool("look", "Looks.", side={"enum": ["left"]})]
        reply = server.client.chat.completions.create(
            model="any",
            messages=[QUESTION],
            tools=tools,
            tool_choice="required",
            parallel_tool_calls=False,
        )
        assert reply.choices[0].message.tool_calls[0].function.name == "look"
        assert server.client.models.list().data[0].max_model_len == 2000


def test_the_manuals_line_with_a_key(tiny):
    with vllm_serve(
        f"{tiny} --dtype auto --api-key token-abc123 {SIZES}", "token-abc123"
    ) as server:
        assert complete(server).usage.completion_tokens == 8
        assert httpx.get(f"{server.url}/v1/models").status_code == 401
        assert str(tiny) not in httpx.get(f"{server.url}/metrics").text


def test_the_manuals_line_for_adapters(tiny, adapters):
    with vllm_serve(
        f"{tiny} --enable-lora --lora-modules sql-lora={adapters['all']} {SIZES}"
    ) as server:
        base, adapted = (complete(server, name, temperature=0) for name in (str(tiny), "sql-lora"))
        assert base.choices[0].text != adapted.choices[0].text
        (labels,) = (
            each.labels for each in series(server) if each.name == "vllm:lora_requests_info"
        )
        assert labels == {
            "max_lora": "1",
            "running_lora_adapters": "sql-lora",
            "waiting_lora_adapters": "",
        }


def test_the_manuals_line_for_a_draft_model(tiny):
    config = shlex.quote(
        json.dumps({"model": str(tiny), "num_speculative_tokens": 5, "method": "draft_model"})
    )
    with vllm_serve(f"{tiny} --seed 42 -tp 1 --speculative-config {config} {SIZES}") as server:
        complete(server, temperature=0, max_tokens=30)
        eventually(lambda: server.metric("jetllama_accepted_draft_tokens_total"))


def test_the_manuals_line_for_reasoning(tiny, tmp_path):
    template = ck.TEMPLATE + "{{ ' no thinking' if enable_thinking is false else '' }}"
    folder = ck.edited_copy(tiny, tmp_path, "tokenizer_config.json", chat_template=template)
    kwargs = """--default-chat-template-kwargs '{"enable_thinking": false}'"""
    with vllm_serve(f"{folder} --reasoning-parser qwen3 {kwargs} {SIZES}") as server:
        bodies = ({}, {"chat_template_kwargs": {"enable_thinking": True}})
        by_default, asked = (
            httpx.post(f"{server.url}/tokenize", json={"messages": [QUESTION], **each}).json()[
                "count"
            ]
            for each in bodies
        )
        assert by_default > asked


def test_the_manuals_config_file_with_several_names(tiny, tmp_path):
    text = f'model: {tiny}\nhost: "127.0.0.1"\nport: 6379\nuvicorn-log-level: "info"\n'
    (tmp_path / "config.yaml").write_text(text)
    with vllm_serve(f"--config {tmp_path}/config.yaml --served-model-name a b {SIZES}") as server:
        assert [each.id for each in server.client.models.list()] == ["a", "b"]
        assert complete(server, "b").model == "a"
        with pytest.raises(openai.NotFoundError, match="use 'a'"):
            complete(server, "c")


def test_the_manuals_line_for_kubernetes(tiny):
    with vllm_serve(f"{tiny} --trust-remote-code --enable-chunked-prefill {SIZES}") as server:
        complete(server, prompt=ck.random_ids(200), max_tokens=1)
        eventually(lambda: server.metric("jetllama_steps_total") == 7)


@pytest.mark.parametrize(
    "line",
    [
        """--limit-mm-per-prompt '{"image": 10}' --mm-processor-kwargs '{"max_pixels": 1003520}'""",
        "--runner generate --max-model-len 4096 --enable-prompt-embeds",
    ],
)
def test_a_feature_that_we_lack_is_refused_by_name(tiny, line):
    assert_refused(jetllama("serve", tiny, *shlex.split(line)), re.findall(r"--[\w-]+", line)[-1])
