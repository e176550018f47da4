"""`ec2e tail`."""

import time
from contextlib import suppress

import click

from ec2e.cli.client import BrokerRefused, Client
from ec2e.cli.display import JobArgument
from ec2e.protocol.commands import AskTail, TailChunk
from ec2e.protocol.messages import MAX_TAIL_BYTES, Stream

FOLLOW_INTERVAL = 1.0


@click.command("tail")
@click.argument("job", type=JobArgument())
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the job ends.")
@click.option("-e", "--stderr", is_flag=True, help="Show stderr, not stdout.")
@click.option(
    "-n", "--lines", type=click.IntRange(0), default=20, show_default=True, help="How many to start with."
)
def tail_command(job: str, follow: bool, stderr: bool, lines: int) -> None:
    """Show the end of what your running JOB has written.

    Exits 1 when the job is not yours or is not running on EC2, and 3 when the broker is down.
    """
    client, job = Client(), job if "." in job else f"{job}.0"
    stream: Stream = "stderr" if stderr else "stdout"
    chunk = client.ask(AskTail(job, stream, -MAX_TAIL_BYTES), TailChunk)
    click.echo(b"".join(chunk.data.splitlines(keepends=True)[-lines:] if lines else ()), nl=False)
    attempt = chunk.attempt
    with suppress(KeyboardInterrupt):
        while follow:
            if len(chunk.data) < MAX_TAIL_BYTES:
                time.sleep(FOLLOW_INTERVAL)
            try:
                chunk = client.ask(AskTail(job, stream, chunk.offset + len(chunk.data)), TailChunk)
            except BrokerRefused as refusal:
                if refusal.not_running:
                    return
                raise
            if chunk.attempt != attempt:
                return
            click.echo(chunk.data, nl=False)
