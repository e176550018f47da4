#!/bin/sh
@boot_line
# The broker fills in this script for each launch template. A baked image needs only the line above.
set -eu
if systemctl cat ec2e-agent.service >/dev/null 2>&1; then exit 0; fi

trap 'echo "ec2e: provisioning failed, so powering off" >&2; poweroff' EXIT
# In case provisioning hangs.
systemd-run --unit=ec2e-provision-limit --on-active=@boot_timeout systemctl poweroff

@proxy
if ! python3 -c 'import boto3' 2>/dev/null; then
    if command -v apt-get >/dev/null; then
        apt-get -q -o Acquire::Retries=5 update
        DEBIAN_FRONTEND=noninteractive apt-get -qy -o Acquire::Retries=5 -o DPkg::Lock::Timeout=300 \
            install --no-install-recommends python3-boto3
    else
        dnf -y install python3-boto3
    fi
fi
cd "$(mktemp -d)"
python3 - @region @bucket @key <<'PYTHON'
import sys, boto3
region, bucket, key = sys.argv[1:]
with open("agent.tar.gz", "wb") as bundle:
    bundle.write(boto3.client("s3", region).get_object(Bucket=bucket, Key=key)["Body"].read())
PYTHON
echo "@sha256  agent.tar.gz" | sha256sum --check
tar -xzmf agent.tar.gz
sh ec2e/data/ami/provision.sh --start
systemctl stop ec2e-provision-limit.timer
trap - EXIT
