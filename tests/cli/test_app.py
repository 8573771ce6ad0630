"""What holds for every command."""

import pytest

from tests.support.postgres import free_port
from trainshape.cli.app import build

COMMANDS = build().commands


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_and_every_option_a_variable(cli, name):
    ran = cli(name, "--help")
    assert ran.status == 0
    assert "Example:" in ran.stdout
    assert f"trainshape {name}" in COMMANDS[name].help.partition("Example:")[2]
    for option in COMMANDS[name].params:
        assert option.help, option.name
        if option.opts[0].startswith("--"):
            assert option.envvar == "TRAINSHAPE" + option.opts[0][1:].upper().replace("-", "_")


def test_variables_stand_for_options(cli, starter_server, monkeypatch):
    monkeypatch.setenv("TRAINSHAPE_TARGET", starter_server.target)
    monkeypatch.setenv("TRAINSHAPE_JSON", "1")
    monkeypatch.setenv("TRAINSHAPE_LORA_RANK", "8")
    answer = cli("select", "Qwen/Qwen3-8B").json()
    assert answer["version"]["snapshot"]["trainer_mode"] == "LORA_TRAINER"


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["select"], 2, "MODEL"),
        (["select", "m", "--max-seq-len", "99999999999"], 2, "2147483647"),
        (["select", "m", "--max-staleness", "nan"], 2, "--max-staleness"),
        (["select", "m\udcff"], 1, "is not utf-8 text"),
        (["select", "m", "--tls-ca", "absent.pem"], 1, "absent.pem: No such file"),
        (["select", "m"], 1, "can't reach a trainshape server"),
        (["events", "--follow"], 1, "can't reach a trainshape server"),
        (["revoke"], 2, "either names or --filter"),
        (["serve", "--listen", "0.0.0.0:0"], 2, "--insecure"),
        (["serve", "--listen", "50051"], 2, "HOST:PORT"),
        (["serve", "--jwt-issuer", "x"], 2, "together"),
        (["serve", "--jwks-url=http://[", "--jwt-issuer=x", "--jwt-audience=x"], 2, "malformed"),
        (["serve", "--max-pending", "99999999999"], 2, "1000000"),
        (["migrate", "--database", "sqlite:///a.db?timeout=x"], 1, "takes no options"),
        (["copy", "--database", "absent.db", "--to", "b.db"], 1, "holds no catalog"),
        (["serve", "--tls-client-ca", "x"], 2, "--tls-cert"),
        (["serve", "--tokens", "absent.yaml"], 1, "absent.yaml: No such file"),
        (["token", "a", "--role", "editor", "--account", "acme"], 1, "only a reader"),
    ],
)
def test_a_mistake_gets_a_message_and_its_status(
    cli, monkeypatch, tmp_path, arguments, status, words
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRAINSHAPE_TARGET", f"127.0.0.1:{free_port()}")
    ran = cli(*arguments)
    assert (ran.status, ran.stdout) == (status, "")
    assert words in ran.stderr
    assert not list(tmp_path.iterdir())


def test_a_new_token_opens_a_server_that_reads_its_file(cli, tmp_path, start_server):
    tokens = tmp_path / "tokens.yaml"
    tokens.write_text("# no newline at the end")
    reader, operator = (
        cli("token", "a: b", "--role", role, "--tokens", tokens).stdout.strip()
        for role in ("reader", "operator")
    )
    assert reader not in tokens.read_text()
    target = start_server(tokens=tokens).target
    assert cli("demand", "--target", target, "--token", operator).status == 0
    assert "needs the role operator" in cli("demand", "--target", target, "--token", reader).stderr
