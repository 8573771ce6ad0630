import pytest

from tests.runs.reporting import TOKENS


@pytest.fixture
def callers(start_server, new_database, tmp_path):
    """A client for each of `CALLERS`, by name, on a server with an empty catalog."""
    tokens = tmp_path / "tokens.yaml"
    tokens.write_text("".join(entry for _, entry in TOKENS.values()))
    server = start_server(new_database(), tokens=tokens)
    return {name: server.client(token=token) for name, (token, _) in TOKENS.items()}
