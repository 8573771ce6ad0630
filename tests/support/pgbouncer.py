"""A real PgBouncer in transaction mode, on loopback, in front of a `Postgres` of the tests' own."""

import os
import shutil
import signal
import socket
import subprocess
import sysconfig
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from tests.support.ports import free_port
from tests.support.postgres import unprivileged
from tests.support.servers import eventually


def find_pgbouncer():
    folders = [sysconfig.get_path("scripts"), os.environ["PATH"], "/usr/sbin"]
    return shutil.which("pgbouncer", path=os.pathsep.join(folders))


class PgBouncer:
    """Each database gets `pool_size` connections to the server, which all its clients share.

    with PgBouncer(primary) as pooler:
        url = pooler.new_database()
        ...
        pooler.point_at(standby)
    """

    def __init__(self, postgres, pool_size=4):
        self.port = free_port()
        self._postgres = postgres
        self._pool_size = pool_size
        self._folder = Path(tempfile.mkdtemp(prefix="trainshape-pgbouncer-"))
        self._folder.chmod(0o755)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_error):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        self._configure()
        with (self._folder / "log").open("ab") as log:
            command = unprivileged([find_pgbouncer(), "pgbouncer.ini"])
            self._process = subprocess.Popen(command, cwd=self._folder, stderr=log)
        eventually(self._is_listening)

    def stop(self):
        """As a crash would."""
        self._process.kill()
        self._process.wait()

    @contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def point_at(self, postgres):
        """Send new transactions to another server. Clients keep their connections."""
        self._postgres = postgres
        self._configure()
        with psycopg.connect(self.url("pgbouncer"), autocommit=True) as console:
            console.execute("RELOAD")

    def url(self, name):
        return f"postgresql://trainshape@127.0.0.1:{self.port}/{name}"

    def new_database(self):
        """The URL, through the pooler, of a new and empty database."""
        return self.url(self._postgres.new_database().rpartition("/")[2])

    def _configure(self):
        (self._folder / "users").write_text('"trainshape" ""\n')
        (self._folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self._postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\nadmin_users = trainshape\n"
            f"pool_mode = transaction\ndefault_pool_size = {self._pool_size}\n"
            # Each transaction gets another connection, so that session state shows at once.
            "server_round_robin = 1\nserver_login_retry = 1\nmax_client_conn = 300\n"
        )

    def _is_listening(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
