import subprocess

from cfnlint.decode import cfn_yaml

from ec2e import shipped
from ec2e.aws.sqs import ATTRIBUTES
from ec2e.protocol.names import Names


def test_the_template_passes_cfn_lint():
    linted = subprocess.run(["cfn-lint", shipped.AMI / "stack.yaml"], capture_output=True, text=True)
    assert (linted.returncode, linted.stdout) == (0, "")


def test_the_template_agrees_with_the_code_and_never_expires_the_ledger():
    resources = cfn_yaml.load(str(shipped.AMI / "stack.yaml"))["Resources"]
    names, queue = Names("${BrokerId}"), resources["StatusQueue"]["Properties"]
    rules = resources["Bucket"]["Properties"]["LifecycleConfiguration"]["Rules"]
    assert queue.pop("QueueName") == {"Fn::Sub": names.status_queue}
    assert {name: str(value).lower() for name, value in queue.items()} == ATTRIBUTES
    assert [rule["Prefix"]["Fn::Sub"] for rule in rules if "ExpirationInDays" in rule] == [
        names.jobs,
        names.logs(""),
    ]
