"""Ports and certificates. They are checked before the weights load, so mistakes show early."""

import logging
import socket
import ssl
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import grpc

from jetllama.errors import ConfigError, first_line
from jetllama.server.access import is_remote
from jetllama.server.config import ServerConfig
from jetllama.util.files import local_path

logger = logging.getLogger(__name__)


class Tls(NamedTuple):
    cert: Path
    key: Path


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _bind(host: str, port: int, flag: str) -> socket.socket:
    """Binds a port without listening, so that nobody connects before the server can answer."""
    listener = None
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, proto, _, target = min(found, key=lambda entry: entry[0])  # IPv4 first.
        listener = socket.socket(family, kind, proto)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(target)
        # SO_REUSEADDR let us bind beside old connections that are still closing. It goes off
        # again so that no other server can bind the port while the weights load.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        cause = getattr(error, "strerror", None) or first_line(error)
        raise ConfigError(
            f"cannot listen on {_address(host, port)}: {cause}; change --{flag} or --host"
        ) from error
    return listener


def _tls_files(config: ServerConfig) -> Tls | None:
    """The certificate and key, once they are known to load; None without TLS."""
    if not (config.tls_cert and config.tls_key):
        return None
    cert = local_path(config.tls_cert)
    key = local_path(config.tls_key)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except OSError as error:
        raise ConfigError(
            f"--tls_cert and --tls_key must be a PEM certificate and its unencrypted key: {first_line(error)}"
        ) from error
    return Tls(cert, key)


@dataclass
class Ports:
    """The ports of both protocols, bound but not yet listening."""

    tls: Tls | None
    grpc_port: socket.socket
    http: socket.socket | None

    @classmethod
    def reserve(
        cls, config: ServerConfig, stack: ExitStack, *, has_key: bool, needs_http: bool = True
    ) -> "Ports":
        """Binds the ports until `stack` closes. Without `needs_http`, HTTP may fail to bind."""
        tls = _tls_files(config)
        ports = cls(tls, stack.enter_context(_bind(config.host, config.port, "port")), http=None)
        if is_remote(ports.grpc_port.getsockname()[0]) and not (has_key or config.allow_anonymous):
            raise ConfigError(
                f"--host={config.host} would let anyone on the network use this server; set "
                "JETLLAMA_API_KEY, --api_key or --api_keys_file, or add --allow_anonymous"
            )
        try:
            if config.http_port >= 0:
                ports.http = stack.enter_context(_bind(config.host, config.http_port, "http_port"))
        except ConfigError as error:
            if needs_http:
                raise
            logger.warning("Metrics will not be served: %s", error)
        return ports

    @property
    def sockets(self) -> list[socket.socket]:
        return [self.grpc_port] if self.http is None else [self.grpc_port, self.http]

    def hand_to_grpc(self, server: grpc.aio.Server) -> str:
        """Gives gRPC its port, and returns the address.

        gRPC takes an address and not a socket, so the port is released and bound again.
        """
        target = _address(*self.grpc_port.getsockname()[:2])
        self.grpc_port.close()
        try:
            if self.tls:
                pair = (self.tls.key.read_bytes(), self.tls.cert.read_bytes())
                server.add_secure_port(target, grpc.ssl_server_credentials([pair]))
            else:
                server.add_insecure_port(target)
        except RuntimeError as error:
            raise ConfigError(f"cannot listen on {target}; change --port or --host") from error
        return target

    def listen_for_http(self) -> str:
        """Starts to accept HTTP connections, and returns the URL."""
        assert self.http is not None
        self.http.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.http.listen(socket.SOMAXCONN)
        return f"{'https' if self.tls else 'http'}://{_address(*self.http.getsockname()[:2])}"
