"""The AWS layer, where a real account or network differs from a plain one."""

import io
import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ec2e.aws import boot_script, images, session
from ec2e.aws.identity import identity
from ec2e.aws.prices import OnDemandPrices
from ec2e.aws.s3 import Bucket
from ec2e.aws.session import AwsAccount
from ec2e.aws.sqs import SqsQueues
from ec2e.emulator.installation import NO_AWS_FILES
from ec2e.protocol.failures import Cause, Fault
from tests.cloud.aws.cloud import REGION, configured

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


def test_china_has_its_own_price_list_and_govcloud_has_none(cloud):
    terms = {"OnDemand": {"t": {"priceDimensions": {"d": {"pricePerUnit": {"CNY": "0.7"}}}}}}
    product = {"product": {"attributes": {"instanceType": "m5.large"}}, "terms": terms}
    cloud.answer("GetProducts", {"PriceList": [json.dumps(product)]})
    china = AwsAccount("cn-north-1")

    assert OnDemandPrices(china).of("cn-north-1") == {"m5.large": 0.7}
    assert set(china.answered) == {"cn-northwest-1"}
    with pytest.raises(Fault, match="no Pricing API"):
        OnDemandPrices(AwsAccount("us-gov-west-1")).of("us-gov-west-1")
    assert len(cloud.params("GetProducts")) == 1


@pytest.mark.parametrize(
    ("name", "refused"),
    [
        ("debian-13-arm64-20260101-2345", False),
        ("Rocky-9-EC2-Base-9.5-20241118.0.x86_64", False),
        ("RHEL-9.4.0_HVM-20240605-x86_64", False),
        ("AlmaLinux OS 9.5.20241122 x86_64", False),
        ("lab-gpu-image", False),
        ("debian-12-amd64-20260101", True),
        ("al2023-ami-2023.6-kernel-6.1-x86_64", True),
        ("RHEL-10.0.0_HVM-x86_64", True),
        ("Rocky-8-EC2-Base-8.9", True),
        ("Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 22.04)", True),
    ],
)
def test_an_images_name_tells_whether_provisioning_would_refuse_it(name, refused):
    assert images.of({"ImageId": "ami-1", "Name": name}).other_system == refused


def read_script(path):
    return boot_script.read(configured(BOOT_SCRIPT=str(path)).routes["main"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["#!/bin/bash\r\necho é\r\n", "echo é\n", "\n#!/bin/bash\necho é\n"])
def test_a_boot_script_is_the_same_however_it_was_saved(tmp_path, encoding, text):
    (tmp_path / "boot.sh").write_bytes(text.encode(encoding))
    assert read_script(tmp_path / "boot.sh").data.decode() == "#!/bin/bash\necho é\n"


def test_a_boot_script_that_is_missing_or_that_anyone_can_change_is_refused(tmp_path):
    with pytest.raises(Fault, match=r"EC2E_BOOT_SCRIPT = .*No such file"):
        read_script(tmp_path / "boot.sh")
    (tmp_path / "boot.sh").touch()
    (tmp_path / "boot.sh").chmod(0o666)
    with pytest.raises(Fault, match="every user can change it"):
        read_script(tmp_path / "boot.sh")
