import psycopg
import pytest

from tests.support.catalogs import apply, selected, shape, version_name
from trainshape.client import Unavailable


def test_a_database_that_has_turned_read_only_is_an_outage_for_writes_alone(start_server, postgres):
    """As the old primary is after a failover. Its connections must not be kept."""
    url = postgres.new_database()
    client = start_server(url).client()
    apply(client, shape("a"))
    name = url.rpartition("/")[2]
    with psycopg.connect(postgres.url("postgres"), autocommit=True) as admin:
        admin.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
        admin.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s",
            [name],
        )
        assert selected(client) == version_name("a")
        with pytest.raises(Unavailable):
            apply(client, shape("b"))
        admin.execute(f"ALTER DATABASE {name} RESET default_transaction_read_only")
    assert apply(client, shape("b"), expected_revision=1).revision == 2
