"""Tries all that a route needs of AWS, launching nothing, and goes on after a fault."""

import functools
import secrets
import time
from collections.abc import Callable
from typing import TypeVar

from ec2e.aws import catalog as catalogs
from ec2e.aws import fleet, images, template, ways_out
from ec2e.aws.bundle import agent_bundle
from ec2e.aws.ec2 import Ec2Fleets
from ec2e.aws.errors import DENIED, NOT_IN_FREE_PLAN, AwsFault, Stated, ignoring, stated_by
from ec2e.aws.kms import KmsKeys
from ec2e.aws.session import AwsAccount, Reply
from ec2e.protocol.failures import Cause, Failure, Fault
from ec2e.protocol.fleet import CapacityPool, Catalog, Launch, Market
from ec2e.protocol.names import Names
from ec2e.protocol.work import Resources
from ec2e.settings import Route, Settings
from ec2e.settings.knobs import ROUTE_KNOBS

T = TypeVar("T")
OLDER_STACK = (
    "The broker's policy does not allow that, so its stack may be of an earlier release, which also lets it "
    "launch anywhere and lets S3 expire held jobs' checkpoints. Run ec2e setup again."
)


class RouteSurvey:
    def __init__(self, account: AwsAccount, fleets: Ec2Fleets, settings: Settings, route: Route) -> None:
        self._fleets = fleets
        self._settings = settings
        self._route = route
        self._ec2 = account.service("ec2", stated_by(route))
        self._ssm = account.service("ssm", stated_by(route))
        self._iam = account.service("iam", stated_by(route))
        self._keys = KmsKeys(account, stated_by(route)["REGION"])
        self.faults: list[Fault] = []
        self.warnings: list[str] = []

    def run(self) -> Catalog | None:
        """The route's catalog, if its settings are good enough to make one."""
        ec2, route = self._ec2, self._route
        subnets = self._try(catalogs.find_subnets, ec2, route.subnets) or []
        if any(isinstance(f, AwsFault) and f.knob == route.knob("REGION") for f in self.faults):
            return None
        self._try(catalogs.check_groups, ec2, route, subnets[0]["VpcId"] if subnets else None)
        image = self._try(catalogs.find_image, ec2, self._ssm, route)
        self._try(catalogs.find_types, ec2, route, image and image["Architecture"])
        catalog = None if self.faults else self._try(self._fleets.catalog, route)
        self._try(self._fleets.instances, route.region)
        if subnets:
            self._try(self._check_ways_out, subnets)
        profile = self._try(self._find_profile) if route.instance_profile else None
        self._try(self._check_disk_key)
        self._try(self._check_deadlines)
        if image:
            self._try(self._check_system, images.of(image))
        if catalog and profile:
            catalog = self._try(self._rehearse_launch, catalog) or catalog
        if catalog:
            self._try(self._check_gpus, catalog)
        return catalog

    def _check_system(self, image: images.Ami) -> None:
        why = f"{image.name} is neither Debian 13 nor EL9, so provisioning would refuse it"
        if image.other_system and image.public:
            raise self._ec2.knobs["IMAGE"].wrong(why)
        if image.other_system:
            self.warnings.append(f"{self._ec2.knobs['IMAGE']}: to judge by its name, {why}.")

    def _check_gpus(self, catalog: Catalog) -> None:
        """Finds GPU types on the stock image, which has no driver, unless a boot script may install one."""
        route, with_gpus = self._route, [kind.name for kind in catalog.types if kind.gpus]
        if not with_gpus or not route.has_stock_image or route.boot_script:
            return
        why = f"route {route.name} may launch {with_gpus[0]}, and the stock image has no NVIDIA driver"
        if len(with_gpus) == len(catalog.types):
            raise Stated(f"EC2E_ROUTE_{route.name}_IMAGE", "").wrong(why)
        self.warnings.append(f"GPU jobs will fail: {why}.")

    def _check_deadlines(self) -> None:
        """Sets and moves that of an instance which does not exist."""
        schedules, region, nobody = self._fleets.schedules, self._route.region, f"i-{'0' * 17}"
        try:
            for seconds in (600, 660):
                schedules.terminate_at(region, nobody, time.time() + seconds)
            schedules.cancel(region, nobody)
        except AwsFault as error:
            if error.failure.cause is not Cause.SETTING and error.code not in DENIED:
                raise
            role = Names(self._settings.broker_id).deadline_role(self._settings.region)
            why = (
                f"Instances in {region} get no deadline, so no job starts there. Run ec2e setup again. "
                f"If you gave it a role for instances, make the role {role} too, as docs/install.md says. "
                f"{error.failure.detail}"
            )
            raise Fault(Failure(Cause.SETTING, why)) from error

    def _check_disk_key(self) -> None:
        try:
            key = self._keys.for_disks(self._ec2.knobs["DISK_KMS_KEY"])
        except AwsFault as error:
            if error.code not in DENIED:
                raise
            self.warnings.append(f"The account's default key for disks cannot be read. {OLDER_STACK}")
            return
        try:
            if arn := self._keys.customers(key):
                self._keys.try_for_disks(arn)
        except AwsFault as error:
            if error.code not in DENIED:
                raise
            detail = (
                f"{key}: the broker may not use it, so instances would die as they start. "
                "Run ec2e setup, and see that the key's own policy lets the account's IAM policies apply"
            )
            raise AwsFault(Failure(Cause.SETTING, detail), knob=self._route.knob("DISK_KMS_KEY")) from None

    def _try(self, step: Callable[..., T], *arguments: object) -> T | None:
        try:
            return step(*arguments)
        except Fault as error:
            self.faults.append(error)
            return None

    def _find_profile(self) -> Reply:
        name = self._route.instance_profile.rpartition("/")[2]
        return self._iam.call("get_instance_profile", InstanceProfileName=name)

    def _check_ways_out(self, subnets: list[Reply]) -> None:
        tables, endpoints = ways_out.describe(self._ec2, subnets[0]["VpcId"])
        cut_off: dict[str, list[str]] = {}
        through_nat = []
        for subnet in subnets:
            table = ways_out.table_of(subnet, tables)
            if ways_out.uses_nat(table) and not ways_out.has_endpoint(
                "S3", self._ec2.region, table, endpoints
            ):
                through_nat.append(subnet["SubnetId"])
            if self._route.proxy or not (why := _why_no_internet(subnet, table)):
                continue
            missing = [
                s
                for s in ("S3", "SQS")
                if not ways_out.has_endpoint(s, self._settings.region, table, endpoints)
            ]
            if missing:
                why = f"no way to {' or '.join(missing)} ({why}, and no VPC endpoint)"
            elif self._route.image == ROUTE_KNOBS["IMAGE"].default:
                why = f"no way to Debian's packages, which the stock image installs at boot ({why})"
            else:
                continue
            cut_off.setdefault(why, []).append(subnet["SubnetId"])
        # An endpoint serves only its own region's buckets.
        if through_nat and self._route.region == self._settings.region:
            self.warnings.append(
                f"Instances in {' '.join(through_nat)} reach S3 through a NAT gateway, which charges for "
                "each GB of input and output. Give their route tables an S3 gateway endpoint, which is free."
            )
        for why, ids in cut_off.items():
            self.faults.append(self._ec2.knobs["SUBNETS"].wrong(f"instances in {' '.join(ids)} have {why}"))

    def _rehearse_launch(self, catalog: Catalog) -> Catalog:
        """Gives the catalog, which is smaller if the account turns out to be on the free plan."""
        try:
            self._rehearse_markets(catalog)
        except AwsFault as error:
            if error.code != NOT_IN_FREE_PLAN:
                raise
            self._fleets.note_free_plan()
            catalog = self._fleets.catalog(self._route)
            self._rehearse_markets(catalog)
            types = " ".join(kind.name for kind in catalog.types)
            self.warnings.append(
                f"The account is on AWS's free plan, so route {self._route.name} has only {types}."
            )
        return catalog

    def _rehearse_markets(self, catalog: Catalog) -> None:
        """The last market is the one that jobs fall back on, so only its refusal stops them."""
        *preferred, last = self._route.market
        self._rehearse(catalog, last)
        for market in preferred:
            try:
                self._rehearse(catalog, market)
            except AwsFault as error:
                self.warnings.append(
                    f"Route {self._route.name} will pay on-demand prices: {error.failure.detail}"
                )

    def _rehearse(self, catalog: Catalog, market: Market) -> None:
        """Makes a dry run with its own template, since deleting one of the broker's could fail a launch."""
        broker, ec2 = self._settings.broker_id, self._ec2
        token = f"check-{secrets.token_hex(8)}"
        name = Names(broker).prefix + token
        zone, subnet = next(iter(catalog.subnets.items()))
        pool = CapacityPool(catalog.types[0].name, zone, market)
        launch = Launch(self._route.name, (pool,), 1, Resources(), None)
        contents = template.contents(
            self._settings, self._route, catalog, 0, agent_bundle().sha256, None, market
        )

        create = functools.partial(template.create, ec2, broker, name, contents, self._route.tags)

        def dry_runs() -> None:
            self._dry_run(
                "create_fleet", **fleet.request(broker, name, catalog, launch, token, self._route.tags)
            )
            # A fleet's dry run stops short of the permissions that its instances need.
            self._dry_run(
                "run_instances",
                LaunchTemplate={"LaunchTemplateName": name},
                InstanceType=pool.type,
                SubnetId=subnet,
                MinCount=1,
                MaxCount=1,
                **({"InstanceMarketOptions": {"MarketType": "spot"}} if market is Market.SPOT else {}),
            )

        create()
        try:
            # A broker that falls idle deletes every template that has its tag, so it may be needed again.
            template.once_visible(dry_runs, before_retry=create)
        finally:
            template.delete(ec2, name)

    def _dry_run(self, operation: str, **params: object) -> None:
        # Whether this one zone offers this one type says nothing about the route.
        with ignoring("DryRunOperation", "Unsupported"):
            self._ec2.call(operation, DryRun=True, **params)


def _why_no_internet(subnet: Reply, table: Reply) -> str:
    for route in table.get("Routes", ()):
        if route.get("DestinationCidrBlock") == "0.0.0.0/0" and route.get("State") != "blackhole":
            if route.get("GatewayId", "").startswith("igw-") and not subnet["MapPublicIpOnLaunch"]:
                return "an internet gateway but no public address"
            return ""
    return "no default route"
