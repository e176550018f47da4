"""Makes moto update a stack as CloudFormation does.

moto forgets a managed policy that it should change, and replaces other resources that AWS changes in place.
"""

import json
from typing import Any

from moto.cloudformation import parsing

_clean_json, _update_resource = parsing.clean_json, parsing.parse_and_update_resource
_KEPT = (
    "AWS::EC2::SecurityGroup",
    "AWS::IAM::InstanceProfile",
    "AWS::IAM::Role",
    "AWS::IAM::User",
    "AWS::S3::Bucket",
    "AWS::SQS::Queue",
)


def mend() -> None:
    parsing.clean_json, parsing.parse_and_update_resource = _without_no_value, _update


def _without_no_value(document: Any, resources: Any) -> Any:
    cleaned = _clean_json(document, resources)
    return [item for item in cleaned if item is not None] if isinstance(cleaned, list) else cleaned


def _update(name: str, resource: dict[str, Any], resources: Any, account_id: str, region_name: str) -> Any:
    if "Condition" in resource and not resources.lazy_condition_map[resource["Condition"]]:
        return None
    old, properties = resources[name], parsing.clean_json(resource["Properties"], resources)
    if old is None:  # its condition was false until now
        return parsing.parse_and_create_resource(name, resource, resources, account_id, region_name)
    if resource["Type"] == "AWS::IAM::ManagedPolicy":
        old.versions[-1].document = json.dumps(properties["PolicyDocument"])
        return old
    moved = resource["Type"] == "AWS::EC2::SecurityGroup" and properties["VpcId"] != old.vpc_id
    if resource["Type"] in _KEPT and not moved:
        return old
    return _update_resource(name, resource, resources, account_id, region_name)
