"""gRPC calls through our own stub, which has the fields of JetStream's final version."""

import subprocess

import grpc
import pytest

from jetllama.server.grpc import protocol


def call(server, max_tokens=8000, ids=(5,), timeout=None, **fields):
    request = protocol.DecodeRequest(
        token_content={"token_ids": ids}, max_tokens=max_tokens, **fields
    )
    return protocol.Stub(grpc.insecure_channel(server.address)).decode(request, timeout=timeout)


def tokens_of(replies, sample=0):
    return [token for reply in replies for token in reply.stream_content.samples[sample].token_ids]


def code_of(replies):
    with pytest.raises(grpc.RpcError) as caught:
        list(replies)
    return caught.value.code().name


def write_certificate(cert, key):
    options = "-x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        ["openssl", "req", *options.split(), "-out", cert, "-keyout", key],
        check=True,
        capture_output=True,
    )
