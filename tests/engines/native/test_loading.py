"""The cached tables, and a process's start and end."""

import json
import logging
import shutil

import pytest
import tokenizers

import raytok
from tests.assets import expected, in_own_process
from tests.hard_text import prose
from tests.small_tokenizers import small

TEXT = "the tide <s> é 12"


def load(name, cache):
    return raytok.Tokenizer.load(
        small(name), "cpu", settings=raytok.Settings(compile_cache_dir=cache)
    )


def test_a_second_load_encodes_and_decodes_without_the_reference(tmp_path, monkeypatch):
    wanted, text = expected(small("plain"), [TEXT, prose(9000)]), f"<s>{TEXT}<s><s>"
    load("plain", tmp_path)
    monkeypatch.setattr(tokenizers, "Tokenizer", None)
    tokenizer = load("plain", tmp_path)
    assert [tokenizer.encode(TEXT), tokenizer.encode(prose(9000))] == wanted
    assert tokenizer.decode(wanted[0]) == tokenizer.streamer().put(wanted[0]) == text


def test_the_tables_are_mapped_so_that_processes_share_them(tmp_path):
    tokenizer = load("plain", tmp_path)
    [tables] = tmp_path.glob("native-*")
    with open("/proc/self/maps") as maps:
        assert tokenizer.engine == "cpu" and str(tables) in maps.read()


def flip_a_bit(entry, _):
    content = bytearray(entry.read_bytes())
    content[len(content) // 2] ^= 1
    entry.unlink()
    entry.write_bytes(content)


def cut_short(entry, _):
    content = entry.read_bytes()
    entry.unlink()
    entry.write_bytes(content[: len(content) // 2])


def replace_by_foreign(entry, foreign):
    entry.unlink()
    shutil.copy(next(foreign.glob(entry.name.split("-")[0] + "-*")), entry)


@pytest.mark.parametrize("damage", [flip_a_bit, cut_short, replace_by_foreign])
def test_a_damaged_or_foreign_entry_is_noticed_and_rebuilt(tmp_path, caplog, damage):
    own, foreign = tmp_path / "own", tmp_path / "foreign"
    load("plain", own), load("prepend", foreign)
    sound = {entry: entry.read_bytes() for entry in own.iterdir()}
    for entry in sound:
        damage(entry, foreign)
    with caplog.at_level(logging.WARNING):
        assert [load("plain", own).encode(TEXT)] == expected(small("plain"), [TEXT])
    assert caplog.text.count("will be rebuilt") == len(sound)
    assert {entry: entry.read_bytes() for entry in own.iterdir()} == sound


def test_a_cache_folder_that_cannot_be_written_is_no_error(tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    assert [load("plain", tmp_path / "file/cache").encode(TEXT)] == expected(small("plain"), [TEXT])


def test_without_the_extension_the_reference_serves_and_one_warning_says_what_to_do():
    output, _ = in_own_process(
        "import logging, sys",
        "logging.basicConfig(stream=sys.stdout)",
        "sys.modules['raytok.engines.native._native'] = None",
        f"loaded = [raytok.Tokenizer.load({str(small('plain'))!r}) for _ in range(2)]",
        f"print(loaded[1].engine, loaded[1].encode({TEXT!r}).tolist(), sep='\\n')",
    )
    warning, engine, ids = output.splitlines()
    assert "extension is not built" in warning and "reinstall" in warning
    assert engine == "reference" and [json.loads(ids)] == expected(small("plain"), [TEXT])


@pytest.mark.parametrize("attempt", range(4))  # it takes a thread that is just returning
@pytest.mark.slow
def test_a_program_may_end_while_its_daemon_threads_encode(attempt):
    output, _ = in_own_process(
        "import threading",
        f"tokenizer, busy = raytok.Tokenizer.load({str(small('plain'))!r}), threading.Barrier(5)",
        "def work():",
        "    busy.wait()",
        "    while True: tokenizer.encode_batch(['the tide ' * 9000] * 9)",
        "for _ in range(4): threading.Thread(target=work, daemon=True).start()",
        "busy.wait()",
        "print(tokenizer.engine)",
    )
    assert output == "cpu"
