from pathlib import Path

import pytest

from tensorsched import Error, settings


@pytest.mark.parametrize(("text", "threads"), [("", None), (" ", None), ("1", 1), (" 12\r\n", 12)])
def test_num_threads(monkeypatch, text, threads):
    monkeypatch.setenv("TENSORSCHED_NUM_THREADS", text)
    assert settings.num_threads() == threads


@pytest.mark.parametrize("text", ["0", "-1", "2.5", "two", "\N{SUPERSCRIPT TWO}", "9" * 5000])
def test_bad_num_threads(monkeypatch, text):
    monkeypatch.setenv("TENSORSCHED_NUM_THREADS", text)
    with pytest.raises(Error, match=r"TENSORSCHED_NUM_THREADS.*at least 1"):
        settings.num_threads()


def test_the_cache_follows_our_setting_then_xdg_then_home(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    for ours, xdg, expected in [
        ("~/mine", "/xdg", "/home/me/mine"),
        ("", "/xdg", "/xdg/tensorsched"),
        ("", "relative", "/home/me/.cache/tensorsched"),
    ]:
        monkeypatch.setenv("TENSORSCHED_CACHE_DIR", ours)
        monkeypatch.setenv("XDG_CACHE_HOME", xdg)
        assert settings.cache_dir() == Path(expected)


def test_logs_and_dumps(monkeypatch, tmp_path):
    assert settings.log_override() is None and settings.dump_dir() is None
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORSCHED_LOG", "my.jsonl")
    monkeypatch.setenv("TENSORSCHED_DUMP", "dump")
    monkeypatch.setenv("XDG_DATA_HOME", "/data")
    assert settings.log_override() == tmp_path / "my.jsonl"
    assert settings.dump_dir() == tmp_path / "dump"
    assert settings.user_log() == Path("/data/tensorsched/tuning.jsonl")


@pytest.mark.parametrize(
    ("variable", "read", "path"),
    [
        ("TENSORSCHED_CACHE_DIR", settings.cache_dir, Path(__file__)),
        ("TENSORSCHED_DUMP", settings.dump_dir, Path(__file__)),
        ("TENSORSCHED_LOG", settings.log_override, Path(__file__).parent),
    ],
)
def test_a_file_for_a_folder_and_the_reverse(monkeypatch, variable, read, path):
    monkeypatch.setenv(variable, str(path))
    with pytest.raises(Error, match=variable):
        read()
