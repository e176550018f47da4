"""`ec2e metrics`."""

import click

from ec2e.broker.monitoring import prometheus
from ec2e.cli.client import BrokerDown, Client
from ec2e.condor.master import router_state
from ec2e.protocol.commands import AskMetrics, Metrics


@click.command("metrics")
def metrics_command() -> None:
    """Print the broker's metrics in Prometheus's text format.

    With EC2E_METRICS_FILE set, the broker keeps them in that file too. When the broker is down, this prints
    ec2e_up 0 and exits 3.
    """
    try:
        metrics = Client().ask(AskMetrics(), Metrics)
    except BrokerDown:
        click.echo(prometheus.text(None, router_state().is_up), nl=False)
        raise
    click.echo(prometheus.text(metrics, router_state().is_up), nl=False)
