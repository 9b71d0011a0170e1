"""Stands in for a host of a TPU slice: its PCI devices, and its metadata server on loopback."""

import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ATTRIBUTES = "/computeMetadata/v1/instance/attributes/"
# The start of a script that finds four chips. JAX is imported first, so that it finds none, and
# whatever would have started libtpu ends the process instead.
WITH_A_TPU = """
import os, sys, jax
from jax._src import hardware_utils, xla_bridge
hardware_utils.num_available_tpu_chips_and_device_id = lambda: (4, hardware_utils.TpuVersion.v5e)
del os.environ["TPU_SKIP_MDS_QUERY"]
start_backend = xla_bridge._init_backend
def start_any_but_tpu(platform):
    if platform == "tpu":
        print("the TPU backend was started", file=sys.stderr, flush=True)
        os._exit(99)
    return start_backend(platform)
xla_bridge._init_backend = start_any_but_tpu
"""
AS_ON_A_TPU_VM = WITH_A_TPU + 'jax.config.update("jax_platforms", "tpu,cpu")\n'
MAIN = "from jetllama.cli.main import main; main()\n"


class _Metadata(BaseHTTPRequestHandler):
    def do_GET(self):
        key = self.path.removeprefix(ATTRIBUTES)
        self.server.asked.append(key)
        value = self.server.attributes.get(key)
        status = self.server.failure or (404 if value is None else 200)
        self.send_response(status if self.headers["Metadata-Flavor"] == "Google" else 403)
        self.end_headers()
        self.wfile.write((value or "").encode())

    def log_message(self, *_):
        pass


@contextmanager
def metadata_server(worker, endpoints):
    """Its `env` is a TPU VM's, in which no variable describes the slice."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Metadata) as server:
        server.attributes = {
            "agent-worker-number": str(worker),
            "worker-network-endpoints": endpoints,
            "tpu-env": "ACCELERATOR_TYPE: 'v5litepod-16'\n",
        }
        server.asked = []
        server.failure = None
        server.address = f"127.0.0.1:{server.server_port}"
        server.env = {k: v for k, v in os.environ.items() if not k.startswith("TPU_")}
        server.env |= {
            "GCE_METADATA_IP": server.address,  # Where JAX asks.
            "GCE_METADATA_HOST": server.address,  # Where libtpu asks.
            "JAX_PLATFORMS": "cpu",
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
