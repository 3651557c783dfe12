import pytest

from tests.executor.drivers import Drivers
from tests.executor.stories import Stage
from tests.faulty_proxy import FaultyProxy, serving


@pytest.fixture(params=["disk", pytest.param("bucket", marks=pytest.mark.slow)])
def any_prefix(request, tmp_path):
    return str(tmp_path / "store") if request.param == "disk" else request.getfixturevalue("gcs_prefix")


@pytest.fixture
def stage(tmp_path):
    return Stage(tmp_path / "stage")


@pytest.fixture
def drivers(tmp_path, stage):
    started = Drivers(tmp_path, stage)
    yield started
    started.kill_all()


@pytest.fixture
def proxy(gcs_prefix, gcs_emulator, monkeypatch):
    """In front of the emulator, for this process and those that it starts."""
    with serving(FaultyProxy(gcs_emulator)) as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        yield server
