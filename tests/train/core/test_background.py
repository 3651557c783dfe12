import threading

from marin.train.core.background import Errand


def test_an_outage_neither_blocks_nor_fails_the_caller(caplog):
    errand, outage_over, calls = Errand("write"), threading.Event(), []

    def request():
        calls.append(threading.current_thread())
        outage_over.wait()
        raise RuntimeError("503")

    for _ in range(3):
        errand.start_if_idle(request)
    outage_over.set()
    errand._thread.join()

    assert len(calls) == 1
    assert "Could not write. Training goes on." in caplog.text
