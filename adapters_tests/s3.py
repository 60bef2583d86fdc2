"""Moto's S3 server on 127.0.0.1, behind a gate that can watch, stall or refuse each request."""

import contextlib
import io
import logging
import threading
import urllib.request

from moto.server import create_backend_app
from werkzeug.exceptions import ClientDisconnected
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

KEY, SECRET, TOKEN = "AKIADUMMYKEY", "dummy-secret-key", "dummy-session-token"


class Server:
    """`gate(request)` runs before each request, and may answer it in moto's place."""

    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.gate = lambda request: None
        self._moto, self._one_at_a_time = create_backend_app("s3"), threading.Lock()
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ENDPOINT_URL_S3": self.url,
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_SESSION_TOKEN": TOKEN,
        }

    @contextlib.contextmanager
    def running(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield self
        finally:
            self._server.shutdown()
            self._server.server_close()

    def make_bucket(self, name):
        urllib.request.urlopen(urllib.request.Request(f"{self.url}/{name}", method="PUT")).close()
        return f"s3://{name}"

    def _serve(self, environ, start_response):
        request = Request(environ)
        try:
            environ["wsgi.input"] = io.BytesIO(request.get_data())
        except ClientDisconnected as error:
            return error(environ, start_response)
        answer = self.gate(request)
        with self._one_at_a_time:  # Moto checks a condition and writes in two steps. S3 takes one.
            answer = answer or Response.from_app(self._moto, environ, buffered=True)
        return answer(environ, start_response)


def refusal(status, code):
    """An error that quotes the credentials, as S3's do."""
    details = f"<AWSAccessKeyId>{KEY}</AWSAccessKeyId><CanonicalRequest>{TOKEN}</CanonicalRequest>"
    return Response(f"<Error><Code>{code}</Code>{details}</Error>", status)
