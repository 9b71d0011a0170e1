"""Starts a server on the default model, streams one answer over JetStream gRPC, and stops it."""

import socket
import subprocess
import sys
import time

import grpc

from jetllama.api.config import DEFAULT_CHECKPOINT
from jetllama.chat.templates import render_chat
from jetllama.server.grpc.protocol import DecodeRequest, HealthCheckRequest, Stub
from jetllama.tokenization.loading import load_tokenizer
from jetllama.util.files import open_folder

QUESTION = "In two sentences, why is the sky blue?"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def wait_until_live(stub: Stub, server: "subprocess.Popen[bytes]") -> None:
    while server.poll() is None:
        try:
            if stub.health_check(HealthCheckRequest(), timeout=1).is_live:
                return
        except grpc.RpcError:
            time.sleep(0.2)
    sys.exit(server.returncode or 1)


def main() -> None:
    port = free_port()
    flags = [f"--port={port}", "--http_port=-1", "--batch_size=1"]
    flags.append("--log_level=warning")  # Or the request's log line lands inside the answer.
    options = [("grpc.max_reconnect_backoff_ms", 500), ("grpc.enable_http_proxy", 0)]
    print(f"Starting a server for {DEFAULT_CHECKPOINT}. The first run downloads it.", flush=True)
    with subprocess.Popen([sys.executable, "-m", "jetllama", "serve", *flags]) as server:
        try:
            stub = Stub(grpc.insecure_channel(f"127.0.0.1:{port}", options))
            wait_until_live(stub, server)
            # JetStream's text is raw, so applying the chat template is the client's job.
            tokenizer = load_tokenizer(open_folder(DEFAULT_CHECKPOINT))
            prompt = render_chat(tokenizer, [{"role": "user", "content": QUESTION}])
            print(f"\n> {QUESTION}")
            for reply in stub.decode(DecodeRequest(text_content={"text": prompt}, max_tokens=200)):
                print(reply.stream_content.samples[0].text, end="", flush=True)
            print("\n", flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
