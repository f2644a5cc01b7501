import pytest

from ckdsl.runtime import devices, driver

from .stand_in import StandIn


@pytest.fixture
def machine(monkeypatch):
    """Gives the machine one GPU of the given arch, or none."""

    def install(arch, kind=StandIn):
        gpu = arch and kind(arch)
        monkeypatch.setattr(driver, "_search", lambda ordinal: gpu if gpu and ordinal == 0 else ["none here"])
        return gpu

    monkeypatch.delenv("CKDSL_DEVICE", raising=False)
    monkeypatch.delenv("CKDSL_DEBUG", raising=False)
    devices._announce.cache_clear()
    return install
