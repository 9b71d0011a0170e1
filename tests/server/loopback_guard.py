"""As `sitecustomize`, makes a Python process refuse, and record, any address but loopback."""

import os
import socket
import sys

LOCAL = (None, "", "localhost", "0.0.0.0", "::", "::1", socket.gethostname())


def guard(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0].decode() if isinstance(arguments[0], bytes) else arguments[0]
    else:
        return
    if host not in LOCAL and not host.startswith("127."):
        with open(os.path.join(os.path.dirname(__file__), "refused"), "a") as record:
            print(host, file=record)
        raise ConnectionRefusedError(f"tests may not contact {host}")


sys.addaudithook(guard)
