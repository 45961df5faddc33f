import pytest
import tokenizers

from raytok import Settings, Tokenizer
from raytok.cache import cached
from tests.small_tokenizers import small


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b[:-1] + b"?", lambda b: b""])
def test_a_damaged_entry_is_rebuilt_and_a_sound_one_is_not(tmp_path, damage):
    settings, builds = Settings(compile_cache_dir=tmp_path), []

    def fetch():
        return cached(settings, "thing", "key", lambda: builds.append(1) or b"content")

    assert (fetch(), fetch(), len(builds)) == (b"content", b"content", 1)
    [entry] = tmp_path.iterdir()
    assert not entry.stat().st_mode & 0o222  # so that nothing changes it under those who map it
    entry.chmod(0o644)
    entry.write_bytes(damage(entry.read_bytes()))
    assert (fetch(), fetch(), len(builds)) == (b"content", b"content", 2)


def test_a_cache_that_cannot_be_written_costs_only_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    settings = Settings(compile_cache_dir=tmp_path / "file" / "cache")
    assert cached(settings, "thing", "key", lambda: b"content") == b"content"
    assert "cannot write to" in caplog.text


def test_nothing_that_one_version_of_tokenizers_made_is_used_with_another(tmp_path, monkeypatch):
    def entries():
        Tokenizer.load(small("plain"), "cpu", settings=Settings(compile_cache_dir=tmp_path))
        return len(list(tmp_path.iterdir()))

    count = entries()
    assert entries() == count > 0
    monkeypatch.setattr(tokenizers, "__version__", "0.1.0")
    assert entries() == 2 * count
