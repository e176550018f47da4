from tests.pool.conftest import _no_real_account, rig  # noqa: F401
