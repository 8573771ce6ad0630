import pytest


@pytest.fixture
def hostfile(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    path = tmp_path / "hostfile"
    path.write_text("gpu[1-3] slots=8\n")
    return path


def hosts_of(ran):
    return {host["hostname"]: host["slots"] for host in ran.json()["hosts"]}


def test_lists_what_is_left(cli, hostfile):
    ran = cli("slots", "-H", hostfile, "--exclude", "gpu1@gpu2:3,5")
    assert ran == (
        0,
        "HOST  COUNT  SLOTS\ngpu2  6      0-2,4,6-7\ngpu3  8      0-7\n14 slots on 2 hosts\n",
        "",
    )


def test_a_repeated_filter_adds_to_the_first(cli, hostfile):
    ran = cli("slots", "-H", hostfile, "-e", "gpu1", "-e", "gpu2", "--json")
    assert list(hosts_of(ran)) == ["gpu3"]


@pytest.mark.parametrize("flags", [("--num_nodes", "--num_gpus"), ("--num-nodes", "--num-gpus")])
def test_both_spellings_of_the_counts(cli, hostfile, flags):
    ran = cli("slots", "--hostfile", hostfile, flags[0], 1, flags[1], 2, "--json")
    assert hosts_of(ran) == {"gpu1": [0, 1]}


def test_a_mask_on_a_host_without_a_file(cli):
    ran = cli("slots", "--pool", "localhost:8", "--visible-devices", "6,4,5")
    assert "localhost  3      6,4-5\n" in ran.stdout
    assert "empty" in cli("slots", "--pool", "localhost:8", "--visible-devices", "").stderr


def test_the_shells_own_mask_is_not_ignored_in_silence(cli, hostfile, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    ran = cli("slots", "-H", hostfile)
    assert "24 slots" in ran.stdout
    assert "--visible-devices" in ran.stderr


def test_a_file_saved_on_windows(cli, hostfile):
    hostfile.write_bytes("# café\r\na slots=1\r\n\r\nb:2\r\n".encode("utf-8-sig"))
    assert hosts_of(cli("slots", "-H", hostfile, "--json")) == {"a": [0], "b": [0, 1]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a:1".encode("utf-16"), "is not UTF-8"),
        (b"", "is empty"),
        (b"a:1\n\x1b[2Jb", r"line 2: expected 'HOST slots=N' or 'HOST:N', not '\x1b[2Jb'"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_is_refused(cli, hostfile, content, message):
    hostfile.unlink()
    if content is not None:
        hostfile.write_bytes(content)
    ran = cli("slots", "-H", hostfile)
    assert (ran.status, ran.stdout) == (1, "")
    assert message in ran.stderr


@pytest.mark.parametrize(
    "arguments",
    [(), ("--pool", "a"), ("--pool", "a:1", "-H", "f"), ("--pool", "a:1", "--num_gpus", 2**31)],
)
def test_wrong_usage(cli, arguments):
    assert cli("slots", *arguments).status == 2


def test_a_pool_takes_slurms_lists_and_names_alone(cli):
    pool = ("--pool", "d05-[41-42]:4", "--pool", "a,b[001,003]", "--default-slots", 2)
    hosts = cli("slots", *pool, "--exclude", "a,d05-41", "--json").json()["hosts"]
    counts = [(host["hostname"], len(host["slots"])) for host in hosts]
    assert counts == [("d05-42", 4), ("b001", 2), ("b003", 2)]
    assert "65,536 hosts" in cli("slots", "--pool", "n[1-9999][1-9999]:1").stderr
