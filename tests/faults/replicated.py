"""PostgreSQL as it is deployed: a primary, a synchronous standby, and PgBouncer."""

from contextlib import contextmanager

from tests.support.pgbouncer import PgBouncer
from tests.support.postgres import Postgres, url_of

_SETTINGS = {
    # After a crash of the primary, writes wait until the standby is back.
    "wal_retrieve_retry_interval": "100ms",
    "wal_keep_size": "64MB",
    "synchronous_standby_names": "*",
}


class Replicated:
    def __init__(self, primary, standby, pooler, name):
        self.primary, self.standby, self.pooler = primary, standby, pooler
        self.urls = [pooler.url(name), url_of(name, primary, standby)]
        """Through the pooler, and to whichever of the two hosts is the primary."""

    def fail_over(self):
        """Crash the primary, promote the standby, and rebuild the first as the new standby."""
        self.primary.stop()
        self.primary, self.standby = self.standby, self.primary
        self.primary.promote()
        self.pooler.point_at(self.primary)
        self.standby.follow(self.primary)

    def let_standby_lag(self):
        """The next failover loses every write from here on."""
        self.primary.configure("synchronous_standby_names", "")
        self.standby.detach()


@contextmanager
def replicated():
    with Postgres(durable=True) as primary:
        for setting, value in _SETTINGS.items():
            primary.configure(setting, value)
        with (
            Postgres(durable=True, standby_of=primary) as standby,
            PgBouncer(primary, pool_size=8) as pooler,
        ):
            yield Replicated(primary, standby, pooler, "postgres")
