from dataclasses import fields

import pytest

import raytok
from raytok import Settings, SettingsError
from tests.assets import ROOT


def test_an_argument_beats_a_variable_which_beats_the_default(monkeypatch):
    monkeypatch.setenv("RAYTOK_LOCAL_BYTES", "5")
    monkeypatch.setenv("RAYTOK_CUDA_EMULATOR", "true")
    assert (Settings().local_bytes, Settings().cuda_emulator, Settings().route) == (5, True, "auto")
    assert Settings(local_bytes=7).local_bytes == 7


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("RAYTOK_LOCAL_BYTES", "-1", r"local_bytes \(RAYTOK_LOCAL_BYTES\) is '-1'"),
        ("RAYTOK_CUDA_EMULATOR", "maybe", "expected 1 or 0"),
        ("RAYTOK_LOST_TIMEOUT_S", "nan", "seconds above 0"),
        ("RAYTOK_ROUTE", "tpu", "auto, gpu or cpu"),
        ("RAYTOK_CUDA_EMULATER", "1", "the closest is RAYTOK_CUDA_EMULATOR"),
    ],
)
def test_a_bad_variable_is_refused_by_name_before_anything_loads(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(SettingsError, match=message):
        raytok.Tokenizer.load("./nowhere")


def test_what_kubernetes_says_of_a_service_called_raytok_is_not_a_setting(monkeypatch):
    before = Settings()
    monkeypatch.setenv("RAYTOK_SERVICE_HOST", "10.0.0.1")
    monkeypatch.setenv("RAYTOK_HEAD_PORT_6379_TCP", "x")
    assert Settings() == before


def test_the_manual_lists_every_setting():
    page = (ROOT / "docs" / "settings.md").read_text()
    assert [field.name for field in fields(Settings) if f"| `{field.name}` |" not in page] == []
