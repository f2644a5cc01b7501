import pytest


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    monkeypatch.setenv("CKDSL_TUNING", str(path := tmp_path / "tuning.json"))
    return path
