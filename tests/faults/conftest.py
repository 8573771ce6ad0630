import pytest

from tests.support.postgres import Postgres


@pytest.fixture(scope="session")
def own_postgres(postgres_installed):
    """A server that syncs its commits, and that these tests may crash and freeze."""
    with Postgres(durable=True) as server:
        yield server
