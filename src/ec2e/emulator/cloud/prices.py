"""Prices. They are made up: near AWS's in size and in how they grow, and no more."""

import json
import zlib
from typing import Any

from moto.ec2.models.instance_types import INSTANCE_TYPES

from ec2e.emulator.cloud import wire
from ec2e.emulator.cloud.http import Reply
from ec2e.emulator.cloud.wire import ApiCall, Refusal

PAGE = 100


def _spread(name: str) -> float:
    """From 0 to 1, and always the same for a name."""
    return zlib.crc32(name.encode()) / 2**32


def on_demand(instance_type: str) -> float:
    """Dollars an hour."""
    about = INSTANCE_TYPES[instance_type]
    base: float = (
        0.035 * about["VCpuInfo"]["DefaultVCpus"]
        + 0.0037 * about["MemoryInfo"]["SizeInMiB"] / 1024
        + 0.03 * about.get("GpuInfo", {}).get("TotalGpuMemoryInMiB", 0) / 1024
    )
    return round(base * (0.9 + 0.2 * _spread(instance_type.partition(".")[0])), 5)


def spot(instance_type: str, zone: str) -> float:
    return round(on_demand(instance_type) * (0.3 + 0.15 * _spread(instance_type.partition(".")[0] + zone)), 5)


def _attributes(instance_type: str, region: str) -> dict[str, str]:
    return {
        "instanceType": instance_type,
        "regionCode": region,
        "operatingSystem": "Linux",
        "tenancy": "Shared",
        "preInstalledSw": "NA",
        "capacitystatus": "Used",
        "marketoption": "OnDemand",
        "licenseModel": "No License required",
        "operation": "RunInstances",
    }


def _product(instance_type: str, region: str) -> str:
    sku = f"{region}-{instance_type}".upper()
    rate = {"unit": "Hrs", "pricePerUnit": {"USD": f"{on_demand(instance_type):.10f}"}}
    about = {
        "productFamily": "Compute Instance",
        "sku": sku,
        "attributes": _attributes(instance_type, region),
    }
    terms = {"OnDemand": {f"{sku}.TERM": {"priceDimensions": {f"{sku}.TERM.RATE": rate}}}}
    return json.dumps({"serviceCode": "AmazonEC2", "product": about, "terms": terms})


def pricing_api(call: ApiCall) -> Reply:
    if call.operation != "GetProducts" or call.parameters.get("ServiceCode") != "AmazonEC2":
        raise Refusal("InvalidParameterException", "The emulator has only GetProducts, for AmazonEC2.")
    wanted = {f["Field"].lower(): f["Value"].lower().split(",") for f in call.parameters.get("Filters", [])}
    region = wanted.get("regioncode", [call.region])[0]
    types = [
        name
        for name in INSTANCE_TYPES
        if all(v.lower() in wanted.get(k.lower(), [v.lower()]) for k, v in _attributes(name, region).items())
    ]
    start = int(call.parameters.get("NextToken", 0))
    end = start + call.parameters.get("MaxResults", PAGE)
    page: dict[str, Any] = {
        "FormatVersion": "aws_v1",
        "PriceList": [_product(t, region) for t in types[start:end]],
    }
    return wire.json_reply(page | ({"NextToken": str(end)} if end < len(types) else {}))
