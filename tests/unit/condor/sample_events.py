"""Values for the events of a job's log and its mail."""

from ec2e.protocol.events import Terminated
from ec2e.protocol.messages import Exit, Usage
from ec2e.protocol.source import Totals
from ec2e.protocol.work import Resources

TIME = 1_800_000_000.25
NEED = Resources(2, 1024, 2_000_000, 1)
USAGE = Usage(61, 2, 4096, 77, 100, 10, 20)
TOTALS = Totals(user_cpu=3661, bytes_sent=30, bytes_received=40)


def ended(value, by_signal=False):
    return Terminated(TIME, Exit(by_signal, value, USAGE), NEED, TOTALS)
