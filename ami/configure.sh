#!/bin/sh
# Makes the ec2e package that this is installed in start at the next boot, or with --undo, no longer.
# provision.sh and the worker's deb and rpm all end here.
set -eu

data=$(cd "$(dirname "$0")/.." && pwd)
configs=/etc/condor/config.d
# The agent runs the startd itself. An upgrade that restarted the agent would power off under its jobs.
masked="condor.service apt-daily.timer apt-daily-upgrade.timer"

if [ "${1:-}" = --undo ]; then
    systemctl disable ec2e-boot.service
    systemctl unmask $masked
    rm -f /etc/systemd/system/ec2e-*.service "$configs/49-ec2e-paths.conf" "$configs/50-ec2e-worker.conf"
    exit
fi

umask 022
echo "EC2E_HOOKS = $data/hooks" >"$configs/49-ec2e-paths.conf"
install -m 644 "$data/hooks/50-ec2e-worker.conf" "$configs/"
# Debian's package leaves these for a master to make, and a worker never runs one.
install -d -o condor -g condor "$(condor_config_val EXECUTE)" "$(condor_config_val SPOOL)"
# A job must not be able to start anything that outlives it.
echo root | tee /etc/cron.allow >/etc/at.allow
install -m 644 "$data"/ami/*.service /etc/systemd/system/
# Debian's package is for the system's Python. Provisioning and the rpms have their own.
case $data in
    /opt/ec2e/*) ;;
    *) sed -i 's|/opt/ec2e/bin/python3|/usr/bin/python3|' /etc/systemd/system/ec2e-*.service ;;
esac
systemctl mask $masked
systemctl enable ec2e-boot.service
