"""How much every money limit has left for a job, an instance or a transfer.

A limit has three thresholds. At the limit itself nothing starts. At its margin running jobs are evicted, and
only what saves their work may still move. At its last threshold they are killed, and nothing moves.
"""

import enum
import math
from collections.abc import Hashable, Iterator

from msgspec import Struct

from ec2e.broker.context import Context
from ec2e.broker.costs import budgets, caps
from ec2e.broker.costs.bills import Bills
from ec2e.broker.costs.kept_storage import KeptStorage
from ec2e.broker.costs.ledger import Ledger
from ec2e.broker.site.shares import SiteShares
from ec2e.protocol.commands import Budget
from ec2e.protocol.numerals import plain
from ec2e.protocol.structs import replace
from ec2e.protocol.work import JobId, cluster_of
from ec2e.settings.projects import present_name

# Of a limit, between its margin and its last threshold. With the default margin, this leaves 1% of the
# promised 10% for what is spent before the broker hears of it.
FOR_SAVING = 0.04
FOR_WRITES = 0.03  # of the same. A stopping job may meanwhile send the rest to the internet, unheard.


class Threshold(enum.Enum):
    LIMIT = enum.auto()  # for new work
    MARGIN = enum.auto()  # for work that is under way, and its results
    WRITES = enum.auto()  # for the shared writes and connections of a job that is being stopped
    LAST = enum.auto()  # for all that such a job spends

    @property
    def is_for_stopping(self) -> bool:
        return self in (Threshold.WRITES, Threshold.LAST)


class Spender(Struct, frozen=True, cache_hash=True):
    """Whom a charge would be booked to. Boot and idle time have no owner and no job."""

    route: str
    owner: str = ""
    project: str = ""
    job: JobId = ""


class Ceiling(Struct, frozen=True):
    """One limit, as it stands. `budget` is None for the cap of a job or a cluster."""

    title: str  # like "monthly budget of the site"
    knob: str  # or the cap's attribute
    limit: float
    spent: float
    reserved: float
    margin: float  # a fraction of the limit, and infinite if running jobs may finish at any price
    budget: Budget | None = None
    least_last: float = 0.0  # the last threshold is no lower than this
    share: float = math.inf  # what this broker's own spend may reach, where other brokers have the rest
    storage: float = 0.0  # what results and checkpoints that are kept in S3 have yet to cost

    @property
    def key(self) -> str:
        return self.title

    @property
    def setting(self) -> str:
        return self.budget.setting if self.budget else f"{self.knob} = {plain(self.limit)}"

    def dollars_at(self, threshold: Threshold) -> float:
        if threshold is Threshold.LIMIT:
            return self.limit
        if math.isinf(self.margin):
            return math.inf
        if threshold is Threshold.MARGIN:
            return self.limit * (1 + self.margin)
        beyond = FOR_WRITES if threshold is Threshold.WRITES else FOR_SAVING
        return max(self.limit * (1 + self.margin + beyond), self.least_last)

    def left(self, threshold: Threshold) -> float:
        """Negative once the threshold is passed, by the site or by this broker within its share."""
        if math.isinf(self.share) or not self.budget:
            return self.left_at_site(threshold)
        to_save = max(0.0, self.least_last - self.limit)
        own_spent = self.spent - self.budget.spent_elsewhere
        own = replace(self, limit=self.share, spent=own_spent, least_last=self.share + to_save)
        return min(self.left_at_site(threshold), own.left_at_site(threshold))

    def is_held_elsewhere(self, dollars: float) -> bool:
        """Whether the site has room for this much, which the other brokers have yet to give up."""
        return self.left(Threshold.LIMIT) <= dollars < self.left_at_site(Threshold.LIMIT)

    def left_at_site(self, threshold: Threshold) -> float:
        """Storage to come can appear all at once, so it never takes away a job's room to save its work."""
        storage = 0.0 if threshold.is_for_stopping else self.storage
        return self.dollars_at(threshold) - self.spent - self.reserved - storage


class Headroom:
    def __init__(self, context: Context, ledger: Ledger, bills: Bills) -> None:
        self._c = context
        self._ledger = ledger
        self._bills = bills
        self.site = SiteShares(context)
        self.kept = KeptStorage(context)
        self._reserved: dict[Hashable, tuple[Spender, float]] = {}
        self.least_last: dict[str, float] = {}  # by a ceiling's key; `enforcement` keeps it up to date

    def reserve(self, key: Hashable, spender: Spender, dollars: float) -> None:
        """Sets dollars aside for something under way, until it is booked. A restart forgets them."""
        self._reserved[key] = spender, dollars

    def release(self, key: Hashable) -> None:
        self._reserved.pop(key, None)

    def spender_of(self, attempt: str) -> Spender:
        """An attempt has a bill from the opening of its claim. Without one, it counts as overhead."""
        bill = self._c.records.bills.get(attempt)
        return Spender(bill.route, bill.payer.owner, bill.payer.project, bill.job) if bill else Spender("")

    def left(self, spender: Spender, threshold: Threshold) -> float:
        """The dollars that may still be spent, which is infinite with no limit."""
        return min((ceiling.left(threshold) for ceiling in self.ceilings(spender)), default=math.inf)

    def is_sites_budget_spent(self) -> bool:
        """Whether no job can start until it is raised or the month ends. What is set aside may come back."""
        return any(ceiling.spent >= ceiling.limit for ceiling in self.ceilings(Spender("")))

    def in_the_way(self, spender: Spender, dollars: float, threshold: Threshold) -> Ceiling | None:
        """The limit that spending this much would take furthest past the threshold, if any."""
        ceilings = self.ceilings(spender)
        if threshold is Threshold.LAST:
            ceilings = list(map(self._less_minimum_charges, ceilings))
        tightest = min(ceilings, key=lambda ceiling: ceiling.left(threshold), default=None)
        if not tightest or dollars <= tightest.left(threshold):
            return None
        self.ask_site_for(tightest, dollars)
        return tightest

    def _less_minimum_charges(self, ceiling: Ceiling) -> Ceiling:
        """Young instances' are booked only as they end, so they come out of the last of the 10%."""
        if not (budget := ceiling.budget) or math.isinf(ceiling.dollars_at(Threshold.LAST)):
            return ceiling
        projects = self._c.settings.projects
        owed = sum(
            each.seconds_to_minimum * (each.hourly or 0.0) / 3600
            for each in self._c.records.instances.values()
            if any(budget.covers(each.route, "", present_name(projects, p.project)) for p, _ in each.payers)
        )
        least = max(ceiling.least_last, ceiling.dollars_at(Threshold.MARGIN))
        most = ceiling.dollars_at(Threshold.LAST) - least
        return replace(ceiling, reserved=ceiling.reserved + min(owed, most))

    def ask_site_for(self, ceiling: Ceiling, dollars: float) -> bool:
        """Asks the other brokers to give up this much. Gives False if they do not have it."""
        if not (ceiling.budget and ceiling.is_held_elsewhere(dollars)):
            return False
        self.site.want(ceiling.budget, dollars + ceiling.reserved)
        return True

    def is_coming(self, spender: Spender, dollars: float, threshold: Threshold) -> bool:
        """Whether all that is in the way is other brokers' reservations, which they may yet give up."""
        short = [ceiling for ceiling in self.ceilings(spender) if dollars > ceiling.left(threshold)]
        asked = [
            self.ask_site_for(c, dollars) and c.budget and self.site.is_awaiting(c.budget) for c in short
        ]
        return bool(short) and all(asked)

    def budgets(self) -> list[Budget]:
        """Every budget, with the whole site's spend."""
        site = self.site
        owners = {owner for member in site.others.values() for _, owner, _ in member.spent}
        return list(map(site.whole, budgets.budgets(site.settings, self._ledger, self._c.date, owners)))

    def renaming_of(self, project: str) -> str:
        """Says why a project's budget may lack what it spent under another name."""
        c = self._c
        pairs = budgets.maybe_renamed(c.settings, self._ledger, c.date) if project else ()
        notices = (budgets.renaming_notice(n, p, self._ledger, c.date) for n, p in pairs if p.name == project)
        return next(notices, "")

    def ceilings(self, spender: Spender) -> list[Ceiling]:
        """Every limit that the spender is under."""
        c = self._c
        project = present_name(c.settings.projects, spender.project)
        over = budgets.over(self.site.settings, self._ledger, c.date, spender.route, spender.owner, project)
        return [*(self.of_budget(self.site.whole(b), spender.job) for b in over), *self._caps(spender.job)]

    def of_budget(self, budget: Budget, job: JobId = "") -> Ceiling:
        reserved = sum(
            dollars
            for spender, dollars in self._reserved.values()
            if budget.covers(
                spender.route, spender.owner, present_name(self._c.settings.projects, spender.project)
            )
        )
        limit = math.inf if budget.limit is None else budget.limit
        settings, title = self._c.settings, budget.title
        # The stand-in for a budget that cannot be read is no reason to stop a running job.
        is_unread = any(problem.knob.upper() == budget.knob.upper() for problem in settings.problems)
        margin, least_last = (
            math.inf if is_unread else settings.budget_margin,
            self.least_last.get(title, 0.0),
        )
        return Ceiling(
            title,
            budget.knob,
            limit,
            budget.spent,
            reserved,
            margin,
            budget,
            least_last,
            self.site.share(budget),
            self.kept.to_come(budget, but_for=job),
        )

    def _caps(self, job_id: JobId) -> Iterator[Ceiling]:
        """A cap has no margin: its owner has asked for the job to be held there."""
        (of_job, of_cluster), held = caps.of_job(self._c, job_id), self._reserved.values()
        if of_job is not None:
            reserved = sum(dollars for spender, dollars in held if spender.job == job_id)
            yield self._cap(f"job {job_id}", caps.OF_JOB, of_job, self._bills.cost_of(job_id), reserved)
        if of_cluster is not None:
            cluster = cluster_of(job_id)
            reserved = sum(dollars for spender, dollars in held if cluster_of(spender.job) == cluster)
            spent = self._bills.cost_of_cluster(cluster)
            yield self._cap(f"cluster {cluster}", caps.OF_CLUSTER, of_cluster, spent, reserved)

    def _cap(self, whose: str, attribute: str, cap: float, spent: float, reserved: float) -> Ceiling:
        title = f"cap of {whose}"
        return Ceiling(title, attribute, cap, spent, reserved, 0.0, None, self.least_last.get(title, 0.0))
