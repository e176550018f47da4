from tests.cloud.aws.cloud import account, cloud, image  # noqa: F401
