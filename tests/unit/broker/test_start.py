"""The broker's first moments."""

import signal

from ec2e.broker.__main__ import Daemon


def test_a_reconfig_that_comes_while_the_configuration_is_first_read_is_not_lost(monkeypatch):
    monkeypatch.setattr("ec2e.condor.config.read", lambda: signal.raise_signal(signal.SIGHUP))
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert Daemon()._hangups.qsize() == 1
    finally:
        signal.signal(signal.SIGHUP, before)
