from pathlib import Path

import pytest

from agentenv_trl import SetupError
from agentenv_trl.backends.mcp.client_files import read_servers

RUN = {"command": "run"}
URL = "http://127.0.0.1/mcp"


@pytest.mark.parametrize(
    "content",
    [
        {"mcpServers": {"a": RUN | {"autoApprove": [], "timeout": 60, "transportType": "stdio", "disabled": False}}},
        {"mcpServers": {"a": RUN | {"enabled": True, "_note": "Hi."}, "b": {"enabled": False, "oauth": {}}}},
        {"mcpServers": {"a": RUN | {"trust": True}, "b": RUN}, "mcp": {"excluded": ["b"]}, "tools": {"sandbox": False}},
        {"mcpServers": {"a": RUN, "b": RUN}, "mcp": {"allowed": ["a"]}},
        {"mcp": {"servers": {"a": RUN | {"sandboxEnabled": False, "env": None}}}, "editor.fontSize": 12},
        {"inputs": [{"id": "key"}], "servers": {"a": RUN, "b": {"disabled": True, "args": ["${input:key}"]}}},
    ],
)
def test_only_the_servers_that_a_client_would_start_are_read(content):
    assert {name: server.command for name, server in read_servers(content).items()} == {"a": "run"}


@pytest.mark.parametrize("key", ["url", "httpUrl", "serverUrl"])
def test_each_clients_name_for_the_address_is_read(key):
    assert read_servers({"a": {key: URL}})["a"].url == URL


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (["$KEY", "--key=$KEY", "Bearer $KEY", "${env:KEY}"], ["k$EY", "--key=k$EY", "Bearer k$EY", "k$EY"]),
        (["${userHome}${pathSeparator}a", "${workspace}/a"], ["/home/me/a", "/episode/a"]),
        (["pa$KEY", "$2b$10", "?$filter=1", "^a$"], ["pa$KEY", "$2b$10", "?$filter=1", "^a$"]),
        (["-lc", "run $PWD/db ${KEY}", "-c", "$KEY"], ["-lc", "run $PWD/db k$EY", "-c", "k$EY"]),
    ],
)
def test_variables_are_filled_in_and_other_dollar_signs_stay(written, meant, monkeypatch):
    monkeypatch.setenv("KEY", "k$EY")
    monkeypatch.setenv("HOME", "/home/me")
    assert read_servers({"a": RUN | {"args": written}})["a"].filled(Path("/episode")).args == meant


@pytest.mark.parametrize(
    ("server", "outside", "message"),
    [
        ({"sandboxEnabled": True}, {}, "`sandboxEnabled`, which is not supported"),
        ({"isActive": False}, {}, "`isActive`"),
        ({"excludedTools": ["rm"]}, {}, "Did you mean 'excludeTools'"),
        ({"excludeTools": "rm"}, {}, "a wrong `excludeTools`"),
        ({"excludeTools": ["rm"], "disabledTools": []}, {}, "both `excludeTools` and `disabledTools`"),
        ({"enabled": "false"}, {}, "a wrong `enabled`"),
        ({"env": {"KEY": "${input:api-key}"}}, {}, r"uses \$\{input:api-key\}"),
        ({"env": {"KEY": "${file:~/key}"}}, {}, r"uses \$\{file:~/key\}"),
        ({"args": ["${workspaceFolder}"]}, {}, r"workspaceFolder.*Write \$\{workspace\}"),
        ({"envFile": "missing.env"}, {}, "missing.env: There is no such file"),
        ({}, {"tools": {"exclude": ["rm"]}}, "`tools.exclude` limits"),
        ({}, {"permissions": {"deny": ["mcp__a__rm"]}}, "`permissions.deny` limits"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, outside, message):
    with pytest.raises(SetupError, match=message):
        read_servers({"mcpServers": {"a": RUN | server}} | outside)


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"a": {\n"command" "run"}}', "line 2"), ('{"a": {"tools": [], "tools": ["*"]}}', "(?i)duplicate key")],
)
def test_a_broken_file_is_refused(text, message, tmp_path):
    (tmp_path / "mcp.json").write_text(text)
    with pytest.raises(SetupError, match=message):
        read_servers(tmp_path / "mcp.json")


def test_escapes_and_yaml_are_read(tmp_path):
    (tmp_path / "a.json").write_text(r'{"a": {"command": "\u00e9\ud83d\ude00\/"}}')
    (tmp_path / "a.yaml").write_text("a:\n  command: é😀/", encoding="utf-8")
    assert [read_servers(tmp_path / name)["a"].command for name in ("a.json", "a.yaml")] == ["é😀/"] * 2
