"""Runs our Engine under the `server_lib.run` of JetStream's last version, and saves its answers.

usage: stock_server.py CHECKPOINT ADAPTERS_FOLDER OPTION REQUESTS_AS_JSON ANSWERS_FILE

The answers go to a file, because JetStream's threads log to stdout, even in the middle of a line.
"""

import json
import os
import sys
import traceback
from functools import partial
from pathlib import Path

import grpc
import jax

from jetllama.engine.jetstream_engine import JetStreamEngine
from tests import checkpoints as ck
from tests.processes import free_port


def main(checkpoint, adapters, option, requests, answers_file):
    from jetstream.core import config_lib, server_lib
    from jetstream.core.proto import jetstream_pb2, jetstream_pb2_grpc

    # Left to itself it listens on every interface.
    server_lib._HOST = "127.0.0.1"
    server_lib.start_http_server = partial(server_lib.start_http_server, addr="127.0.0.1")
    create = partial(JetStreamEngine.create, ck.small_config(checkpoint, max_cache_length=600))
    engines = config_lib.ServerConfig(
        interleaved_slices=("cpu=1",), interleaved_engine_create_fns=(create,)
    )
    options = {
        "lora": {"lora_input_adapters_path": adapters},
        # So little of the device's memory that caches go to the host and back.
        "cache": {"prefix_caching_config": config_lib.PrefixCachingConfig(300_000, 10**8)},
        "metrics": {"metrics_server_config": config_lib.MetricsServerConfig(free_port())},
        "warmup": {"enable_model_warmup": True},
        "samples": {"multi_sampling": True},
    }
    chosen = {name: value for each in option.split("+") for name, value in options[each].items()}
    port = free_port()
    server = server_lib.run(port, engines, jax.devices(), **chosen)
    stub = jetstream_pb2_grpc.OrchestratorStub(grpc.insecure_channel(f"127.0.0.1:{port}"))
    answers = []
    for fields in json.loads(requests):
        replies = stub.Decode(jetstream_pb2.DecodeRequest(**fields), wait_for_ready=True)
        ids = [token for reply in replies for token in reply.stream_content.samples[0].token_ids]
        answers.append(ids)
    Path(answers_file).write_text(json.dumps(answers))
    return server  # It would stop if it were collected sooner.


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception:
        traceback.print_exc()
    os._exit(0)  # JetStream's threads never end.
