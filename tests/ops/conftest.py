import pytest


@pytest.fixture(autouse=True)
def _ops_promote_nothing(strict_dtypes):
    pass
