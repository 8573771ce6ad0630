"""What holds for every command."""

import json

import pytest

from tests.support.ports import free_port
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
        (["token", "a", "--role", "operator", "--account", "acme"], 1, "only a reader"),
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


@pytest.mark.parametrize(
    ("arguments", "status", "code", "reason"),
    [
        (["select", "absent"], 1, "NOT_FOUND", "NO_TRAINING_CONFIGURATION"),
        (["select", "m", "--accelerator", "A100"], 1, "INVALID_ARGUMENT", "AMBIGUOUS_ACCELERATOR"),
        (["select", "m\udcff"], 1, "INVALID_ARGUMENT", "INVALID_REQUEST"),
        (["slots", "--pool", "a:1", "--include", "b"], 1, "INVALID_ARGUMENT", "UNKNOWN_HOST"),
        (["slots", "--hostfile", "absent"], 1, "INVALID_ARGUMENT", "INVALID_FILE"),
        (["apply", "absent.yaml"], 1, "INVALID_ARGUMENT", "INVALID_FILE"),
        (["revoke"], 2, "INVALID_ARGUMENT", "INVALID_USAGE"),
        (["select", "m", "--no-such-option"], 2, "INVALID_ARGUMENT", "INVALID_USAGE"),
    ],
)
def test_with_json_an_error_is_json(
    cli, starter_server, monkeypatch, arguments, status, code, reason
):
    monkeypatch.setenv("TRAINSHAPE_TARGET", starter_server.target)
    by_flag = cli(*arguments, "--json")
    monkeypatch.setenv("TRAINSHAPE_JSON", "true")
    for ran in (by_flag, cli(*arguments)):
        assert (ran.status, ran.stdout) == (status, "")
        error = json.loads(ran.stderr)["error"]
        assert (error["code"], error["reason"]) == (code, reason)
        assert error["message"]


def test_a_json_error_has_what_the_server_said(cli, starter_server):
    ran = cli("select", "m", "--accelerator", "A100", "--target", starter_server.target, "--json")
    error = json.loads(ran.stderr)["error"]
    assert error["metadata"] == {"likely_types": "NVIDIA_A100_40GB, NVIDIA_A100_80GB"}
    assert error["request_id"]


def test_a_json_error_places_each_mistake_in_a_catalog_file(cli, starter_server, tmp_path):
    (tmp_path / "c.yaml").write_text("models:\n- {base_model: m, num_attention_heads: many}")
    ran = cli("apply", tmp_path / "c.yaml", "--target", starter_server.target, "--json")
    (found,) = json.loads(ran.stderr)["error"]["violations"]
    assert (found["line"], found["field"]) == (2, "models[0].num_attention_heads")


def test_a_scripts_own_json_option_is_not_ours(cli):
    ran = cli("launch", "m", "--pool", "a:1", "--pool", "b", "--", "train.py", "--json")
    assert (ran.status, ran.stderr[:6]) == (2, "Usage:")
