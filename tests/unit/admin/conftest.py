from tests.unit.aws.cloud import account, cloud, image  # noqa: F401
