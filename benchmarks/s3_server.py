"""moto's S3 server on loopback, with a count of what it serves and a way to cut a reply short."""

import logging
import os
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest.mock import patch

import fsspec
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from weakshot.data_pipes.storage.remote import Remote


class Served(NamedTuple):
    method: str
    path: str
    size: int


@dataclass
class Server:
    secret: str = field(default_factory=lambda: secrets.token_hex(20))
    bucket: Remote = field(default_factory=lambda: Remote("s3://none"))
    served: list[Served] = field(default_factory=list)
    cuts: Callable[[Served], bool] = lambda reply: False
    """Whether to drop the connection halfway through a reply."""
    _moto: Any = field(default_factory=lambda: DomainDispatcherApplication(create_backend_app))
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def start_afresh(self) -> None:
        self.bucket, self.cuts = Remote(f"s3://{secrets.token_hex(8)}"), lambda reply: False
        fsspec.filesystem("s3").mkdir(self.bucket.url)
        self.served.clear()

    def __call__(self, request: dict[str, Any], start: Any) -> Iterable[bytes]:
        with self._lock:  # moto's stores are not safe to share between threads.
            body = b"".join(self._moto(request, start))
            reply = Served(request["REQUEST_METHOD"], request["PATH_INFO"], len(body))
            self.served.append(reply)
            return [body[: len(body) // 2] if self.cuts(reply) else body]


@contextmanager
def local_s3() -> Iterator[Server]:
    """While it runs, the environment points s3:// at it."""
    app = Server()
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": "local",
        "AWS_SECRET_ACCESS_KEY": app.secret,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }
    try:
        with patch.dict(os.environ, environment):
            fsspec.get_filesystem_class("s3").clear_instance_cache()
            app.start_afresh()
            yield app
    finally:
        server.shutdown()
