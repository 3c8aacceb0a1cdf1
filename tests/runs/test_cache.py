import os

import torch

from mechbias.runs.cache import Cache


def test_a_chunk_with_zeroed_bytes_is_computed_again(tmp_path):
    cache = Cache(tmp_path)
    cache.keep("key", {"result": torch.ones(99)})
    assert cache.recall("key")["result"].sum() == 99
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-40] + bytes(40))
    assert cache.recall("key") is None


def test_a_cache_that_cannot_be_written_stops_nothing(cli, folders, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MECHBIAS_CACHE", str(tmp_path / "file" / "cache"))
    cli("evaluate", "--model", folders("gpt2"), "--benchmark", "bundled", "--out", "run", "--wandb", "off")
    assert (tmp_path / "run" / "metrics.csv").is_file()
    assert caplog.text.count("cannot be written") == 1


def test_pruning_keeps_what_was_used_last_and_other_files(tmp_path):
    cache = Cache(tmp_path, limit=2500)
    for age, key in enumerate("abcd"):
        cache.write(key, bytes(1000))
        os.utime(max(tmp_path.iterdir(), key=os.path.getmtime), (age, age))
    (tmp_path / "notes.txt").write_bytes(bytes(9999))
    cache.read("a")
    cache.prune()
    assert [key for key in "abcd" if cache.read(key)] == ["a", "d"]
    assert (tmp_path / "notes.txt").exists()


def test_the_key_covers_bundled_text(tmp_path, monkeypatch):
    from mechbias.runs import cache

    monkeypatch.setattr(cache, "__file__", str(tmp_path / "runs" / "cache.py"))
    keys = set()
    for text in ("one", "two"):
        (tmp_path / "people.txt").write_text(text)
        keys.add(cache._software.__wrapped__())
    assert len(keys) == 2
