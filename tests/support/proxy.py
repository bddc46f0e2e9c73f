"""An HTTP proxy in front of a test's own S3 server. It logs requests, and can delay, spoil or refuse them."""

import http.client
import random
import socket
import struct
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote


class Request(NamedTuple):
    method: str
    path: str
    status: int
    size: int  # of the answer's body


class Proxy(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, upstream_port, listener=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if listener:
            self.socket.close()
            self.socket = listener
        self.upstream_port = upstream_port
        self.requests = []
        self.delay = 0.0
        self.fault_rate = 0.0
        self.faults = []
        self.refuse = lambda method, path: None  # or a (status, S3 error code)
        self.before = lambda method, path: None
        self.dropped_headers = {"expect"}  # in lower case
        self.random = random.Random(0)

    @property
    def endpoint(self):
        return "http://{}:{}".format(*self.socket.getsockname())

    def handle_error(self, request, client_address):
        """Clients get killed in these tests."""


@contextmanager
def proxy_to(server, listener=None):
    with Proxy(server.port, listener) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, path = self.server, unquote(self.path)
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionResetError
        proxy.before(self.command, path)
        time.sleep(proxy.delay)
        fault = proxy.random.random() < proxy.fault_rate and proxy.random.choice(["503", "reset", "short"])
        if fault:
            proxy.faults.append(fault)
        if refusal := ((503, "ServiceUnavailable") if fault == "503" else proxy.refuse(self.command, path)):
            status, code = refusal
            content = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            headers = [("Content-Length", len(content))]
        else:
            status, headers, content = self.forward(body)
        proxy.requests.append(Request(self.command, path, status, len(content)))

        # The server has acted by now, so a reset also loses the answer to a write that succeeded.
        if fault == "reset" or (fault == "short" and not content):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            return
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if fault == "short" else content)
        self.close_connection = fault == "short"

    def forward(self, body):
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        try:
            # Host is passed on as it came, because the signature covers it.
            dropped = self.server.dropped_headers
            headers = {name: value for name, value in self.headers.items() if name.lower() not in dropped}
            upstream.request(self.command, self.path, body, headers)
            answer = upstream.getresponse()
            content = answer.read()
        finally:
            upstream.close()
        length = answer.getheader("Content-Length", "0") if self.command == "HEAD" else len(content)
        own = ("connection", "transfer-encoding", "content-length")
        passed = [(name, value) for name, value in answer.getheaders() if name.lower() not in own]
        return answer.status, [*passed, ("Content-Length", length)], content

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay  # noqa: N815
