"""Makes the broker dormant while the site's budget is spent and nothing is on EC2. Its polling is billed."""

from ec2e.broker import timings
from ec2e.broker.context import Context
from ec2e.broker.costs.headroom import Headroom


class Dormancy:
    def __init__(self, context: Context, headroom: Headroom) -> None:
        self._c = context
        self._headroom = headroom
        self._settings = context.settings
        self._needed_at = context.now

    def tick(self) -> None:
        """New settings wake it too, since another host's limit may be about to rise with them."""
        c, records = self._c, self._c.records
        has_work = records.instances or records.launches or records.claims
        if has_work or c.settings is not self._settings or not self._headroom.is_sites_budget_spent():
            self._settings, self._needed_at = c.settings, c.now
        c.is_dormant = c.now > self._needed_at + timings.DORMANT_AFTER
