"""A real PostgreSQL server of the tests' own, on loopback."""

import itertools
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg

from tests.support.ports import free_port


def find_binaries():
    """The folder of `initdb` and `pg_ctl`, or None. Debian keeps them off the PATH."""
    if found := shutil.which("initdb"):
        return Path(found).resolve().parent
    installed = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    newest = max(installed, key=lambda path: float(path.parts[-3]), default=None)
    return newest and newest.parent


class Postgres:
    """`durable=False` turns fsync off, for tests that never kill the database."""

    def __init__(self, *, durable=False):
        self.binaries = find_binaries()
        self.port = free_port()
        self._durable = durable
        self._names = (f"catalog{number}" for number in itertools.count())
        # PostgreSQL refuses to run as root.
        self._user = "postgres" if os.geteuid() == 0 else None
        self._folder = Path(tempfile.mkdtemp(prefix="trainshape-postgres-"))
        if self._user:
            shutil.chown(self._folder, self._user)

    def __enter__(self):
        # A linguistic collation, as most servers have: the store must not depend on the default.
        locale = ("--locale=C", "--locale-provider=icu", "--icu-locale=en")
        self._run("initdb", "-U", "trainshape", "--auth=trust", "--no-sync", "-E", "UTF8", *locale)
        self.start()
        return self

    def __exit__(self, *_error):
        with suppress(subprocess.CalledProcessError):
            self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        fsync = "on" if self._durable else "off"
        options = f"-p {self.port} -h 127.0.0.1 -k '' -c fsync={fsync} -c max_connections=300"
        self._run("pg_ctl", "start", "--wait", "-o", options, "-l", str(self._folder / "log"))

    def stop(self):
        """As a crash would: no checkpoint, and every connection cut."""
        self._run("pg_ctl", "stop", "--wait", "-m", "immediate")

    @contextmanager
    def frozen(self):
        """Every process of the server under SIGSTOP: connections stay open, and nothing answers."""
        pid = int((self._folder / "data/postmaster.pid").read_text().split()[0])
        server = psutil.Process(pid)
        server.suspend()
        children = server.children()
        try:
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.suspend()
            yield
        finally:
            for process in [*children, server]:
                with suppress(psutil.NoSuchProcess):
                    process.resume()

    def url(self, name):
        return f"postgresql://trainshape@127.0.0.1:{self.port}/{name}"

    def new_database(self):
        """The URL of a new, empty database."""
        name = next(self._names)
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def _run(self, program, *arguments):
        command = [self.binaries / program, *arguments, "-D", self._folder / "data"]
        if self._user:
            # Not `user=`: that forks, and a fork beside gRPC's threads aborts.
            ids = (f"--reuid={self._user}", f"--regid={self._user}", "--init-groups")
            command = ["setpriv", *ids, *command]
        subprocess.run(command, cwd=self._folder, check=True, capture_output=True)
