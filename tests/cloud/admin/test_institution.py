"""Set-up and checks in an account that has rules of its own."""

import json
import re
import tarfile

import pytest

from ec2e import settings
from ec2e.aws.sqs import SqsQueues
from tests.cloud.admin.commands import ec2e, launch, prose
from tests.cloud.admin.test_check import faults, furnished  # noqa: F401
from tests.cloud.admin.test_setup import parameters, printed_knobs
from tests.cloud.aws.cloud import CONFIG, REGION, configured, refusal
from tests.first_release.source import ARCHIVE

FAR = "eu-west-1"


def stacks(cloud, region=REGION):
    return cloud.client("cloudformation", region).describe_stacks()["Stacks"]


def report(**knobs):
    return json.loads(ec2e("check", "--json", **knobs).stdout)


def test_tags_go_on_the_stack_and_are_printed_and_remembered(cloud):
    knobs = printed_knobs(ec2e("setup", "--tags", 'CostCenter=12 Project="Big Science"'))
    wanted = {"CostCenter": "12", "Project": "Big Science"}

    assert settings.load(CONFIG | knobs).tags == wanted
    assert {tag["Key"]: tag["Value"] for tag in stacks(cloud)[0]["Tags"]} == wanted | {"ec2e:broker": "site"}
    assert "is up to date" in prose(ec2e("setup"))
    assert "will be changed" in prose(ec2e("setup", "--dry-run", TAGS="CostCenter=13"))
    assert "EC2E_TAGS = CostCenter: " in prose(ec2e("setup", TAGS="CostCenter"))


def test_one_key_serves_the_disks_the_bucket_and_the_queues(cloud):
    kms = cloud.client("kms")
    arn = kms.create_key()["KeyMetadata"]["Arn"]
    kms.create_alias(AliasName="alias/lab", TargetKeyId=arn)
    knobs = printed_knobs(ec2e("setup", "--kms-key", "alias/lab"))
    (grant,) = kms.list_grants(KeyId=arn)["Grants"]

    assert {knobs[f"EC2E_{kind}_KMS_KEY"] for kind in ("DISK", "BUCKET", "QUEUE")} == {arn}
    assert (parameters(cloud)["DiskKeyArns"], parameters(cloud)["DataKeyArns"]) == (arn, arn)
    assert grant["GranteePrincipal"].endswith("/AWSServiceRoleForEC2Spot")
    assert arn in str(cloud.client("s3").get_bucket_encryption(Bucket=knobs["EC2E_BUCKET"]))

    assert "EC2E_BUCKET_KMS_KEY" not in printed_knobs(ec2e("setup", "--kms-key", ""))
    assert (parameters(cloud)["DiskKeyArns"], parameters(cloud)["DataKeyArns"]) == ("", arn)
    assert "KMS_KEY = alias/typo" in prose(ec2e("setup", "--kms-key", "alias/typo"))


def test_a_queue_is_made_with_its_key_and_tags_and_without_tags_only_under_an_old_stack(cloud, account):
    site = configured(TAGS="CostCenter=12", QUEUE_KMS_KEY="alias/lab")
    SqsQueues(account, site).create("ec2e_site_i-1")
    (made,) = cloud.params("CreateQueue")
    assert made["tags"] == {"CostCenter": "12", "ec2e:broker": "site", "ec2e:instance": "i-1"}
    assert made["Attributes"]["KmsMasterKeyId"] == "alias/lab"

    cloud.answer("CreateQueue", refusal("AccessDenied"), None, refusal("AccessDenied"))
    SqsQueues(account, configured()).create("ec2e_site_i-2")
    assert "tags" not in cloud.params("CreateQueue")[-1]
    with pytest.raises(Exception, match="lack a permission"):
        SqsQueues(account, site).create("ec2e_site_i-3")


def test_a_second_region_joins_the_site_and_can_leave_it(cloud, image):
    ec2e("setup")
    added = ec2e("setup", "--region", FAR)
    knobs = printed_knobs(added)
    (subnet, *_) = knobs["EC2E_ROUTE_eu_west_1_SUBNETS"].split()

    assert [stack["StackName"] for stack in stacks(cloud, FAR)] == ["ec2e--region-site"]
    assert len(cloud.client("iam").list_users()["Users"]) == 1
    assert len(cloud.client("s3").list_buckets()["Buckets"]) == 2  # with the fixture's
    assert parameters(cloud)["Regions"] == f"{FAR},{REGION}"
    assert f"arn:aws:ec2:{FAR}:*:subnet/{subnet}" in parameters(cloud)["SubnetArns"]
    assert "is up to date" in prose(ec2e("setup"))

    instance = launch(cloud, image, region=FAR)
    assert instance in ec2e("teardown", "--region", FAR, "--yes").output
    cloud.client("ec2", FAR).terminate_instances(InstanceIds=[instance])
    assert ec2e("teardown", "--region", FAR, "--yes").exit_code == 0
    ec2e("setup")
    assert (stacks(cloud, FAR), parameters(cloud)["Regions"]) == ([], REGION)

    ec2e("setup", "--add-region", FAR)
    assert ec2e("teardown", "--yes").exit_code == 0
    assert stacks(cloud, FAR) == stacks(cloud) == []


def test_a_stack_of_the_first_release_is_updated_in_place_and_keeps_what_its_routes_use(cloud, image):
    with tarfile.open(ARCHIVE) as archive:
        old = archive.extractfile("ami/stack.yaml").read().decode()
    bucket = re.search(r"ec2e-site-\w+", ec2e("setup", "--dry-run").output)[0]
    ec2 = cloud.client("ec2")
    given = {"BrokerId": "site", "BucketName": bucket, "VpcId": ec2.describe_vpcs()["Vpcs"][0]["VpcId"]}
    cloud.client("cloudformation").create_stack(
        StackName="ec2e-site",
        TemplateBody=old,
        Parameters=[{"ParameterKey": key, "ParameterValue": value} for key, value in given.items()],
    )
    before = stacks(cloud)[0]["Outputs"]
    far_subnet = cloud.client("ec2", FAR).describe_subnets()["Subnets"][0]["SubnetId"]
    far = {"REGION": FAR, "SUBNETS": far_subnet, "SECURITY_GROUPS": "sg-0far", "IMAGE": "ami-0bad"}
    done = ec2e("setup", **{f"ROUTE_MAIN_{knob}": value for knob, value in far.items()})

    assert "Warning: EC2E_ROUTE_main_IMAGE = ami-0bad" in prose(done)
    assert all(output in stacks(cloud)[0]["Outputs"] for output in before)
    assert far_subnet in parameters(cloud)["SubnetArns"]
    assert parameters(cloud)["GroupArns"] == f"arn:aws:ec2:{FAR}:*:security-group/sg-0far"


def test_teardown_empties_a_versioned_bucket(cloud):
    s3, bucket = cloud.client("s3"), printed_knobs(ec2e("setup"))["EC2E_BUCKET"]
    s3.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    for key in ("site/ledger/2026-01", "site/ledger/2026-01", "site/jobs/in/a"):
        s3.put_object(Bucket=bucket, Key=key, Body=b"x")
    s3.delete_object(Bucket=bucket, Key="site/jobs/in/a")

    assert ec2e("teardown", "--yes").exit_code == 0
    assert bucket not in str(s3.list_buckets())


def test_check_warns_of_an_old_stack_and_still_passes(cloud):
    cloud.answer("GetEbsDefaultKmsKeyId", refusal("UnauthorizedOperation"))
    found = report()
    assert found["ok"] and "Run ec2e setup again" in str(found["warnings"])


def test_check_warns_of_nat_with_no_s3_endpoint(cloud):
    ec2 = cloud.client("ec2")
    vpc = ec2.create_vpc(CidrBlock="10.0.0.0/16")["Vpc"]["VpcId"]
    subnet = ec2.create_subnet(VpcId=vpc, CidrBlock="10.0.0.0/24")["Subnet"]["SubnetId"]
    assert report(SUBNETS=subnet, PROXY="proxy.example.edu:3128")["ok"]

    (table,) = ec2.describe_route_tables(Filters=[{"Name": "vpc-id", "Values": [vpc]}])["RouteTables"]
    nat = ec2.create_nat_gateway(SubnetId=subnet)["NatGateway"]["NatGatewayId"]
    ec2.create_route(RouteTableId=table["RouteTableId"], DestinationCidrBlock="0.0.0.0/0", NatGatewayId=nat)
    assert "through a NAT gateway" in str(report(SUBNETS=subnet)["warnings"])

    s3 = "com.amazonaws.us-east-1.s3"
    ec2.create_vpc_endpoint(VpcId=vpc, ServiceName=s3, RouteTableIds=[table["RouteTableId"]])
    assert "NAT" not in str(report(SUBNETS=subnet)["warnings"])


def test_check_names_a_public_image_of_another_system(cloud, image):
    (found,) = cloud.client("ec2").describe_images(ImageIds=[image])["Images"]
    ubuntu = {"Images": [found | {"Name": "ubuntu/images/ubuntu-noble-24.04-amd64-server", "Public": True}]}
    cloud.answer("DescribeImages", ubuntu, ubuntu)
    assert "provisioning would refuse it" in faults()["EC2E_IMAGE"]["message"]


def test_check_names_a_bare_user_name_and_a_cap_that_leaves_no_room():
    assert set(faults(ALLOW="alice", MAX_DISK_GB="10")) == {"EC2E_ALLOW", "EC2E_MAX_DISK_GB"}
