"""The AWS layer behind a proxy that answers for itself, or on a link that stalls."""

import io
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ec2e.aws import session
from ec2e.aws.identity import identity
from ec2e.aws.s3 import Bucket
from ec2e.aws.session import AwsAccount
from ec2e.aws.sqs import SqsQueues
from ec2e.emulator.installation import NO_AWS_FILES
from ec2e.protocol.failures import Cause, Fault
from tests.cloud.aws.cloud import REGION

PAGE = b"\n<html><head><title>Blocked &amp; logged</title></head><body>LONG TEXT</body></html>"


@pytest.fixture
def serve(monkeypatch):
    """Puts a handler on loopback in AWS's place, and gives an account that calls it."""
    servers = []

    def start(answer):
        methods = {f"do_{method}": answer for method in ("GET", "POST", "PUT")}
        handler = type("Handler", (BaseHTTPRequestHandler,), methods | {"protocol_version": "HTTP/1.1"})
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), handler))
        server.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        environment = {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b", "no_proxy": "127.0.0.1"}
        environment["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.server_port}"
        for name, value in (NO_AWS_FILES | environment).items():
            monkeypatch.setenv(name, value)
        return AwsAccount(REGION)

    yield start
    for server in servers:
        server.shutdown()


def reply(handler, status, body=b""):
    handler.rfile.read(int(handler.headers.get("content-length", 0)))
    handler.send_response(status)
    handler.send_header("content-length", str(len(body)))
    handler.end_headers()
    handler.wfile.write(body)


@pytest.mark.parametrize("status", [200, 403, 407, 503])
def test_a_proxys_page_is_named_by_its_title_and_never_taken_for_an_answer(serve, status):
    account = serve(lambda handler: reply(handler, status, PAGE))
    calls = (
        lambda: identity(account),
        lambda: SqsQueues(account).names("ec2e_"),
        lambda: Bucket(account, "bucket").put("key", io.BytesIO(b"x")),
        lambda: account.service("ec2").call("describe_subnets"),
    )
    for call in calls:
        with pytest.raises(Fault) as raised:
            call()
        assert raised.value.failure.cause is Cause.OUTAGE
        assert f'HTTP {status} with a web page headed "Blocked & logged"' in str(raised.value)
        assert "LONG TEXT" not in str(raised.value)


def test_an_upload_outlasts_a_stall_that_is_longer_than_the_time_to_connect(serve):
    tries = []

    def stall(handler):
        tries.append(handler.path)
        time.sleep(session._CONNECT_SECONDS + 0.5)
        reply(handler, 200)

    Bucket(serve(stall), "bucket").put("key", io.BytesIO(bytes(8 * 2**20 - 1)))
    assert len(tries) == 1
