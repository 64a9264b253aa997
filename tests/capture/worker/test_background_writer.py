import threading

import numpy as np

from numdiff.arrays import from_numpy
from numdiff.capture.worker.background_writer import BackgroundWriter
from numdiff.snapshot.tensors import MemoryStore


def store(name):
    return MemoryStore({f"{name}/a.safetensors": {"x": from_numpy(np.zeros(100, np.uint8))}})


def test_the_queue_overlaps_cases_up_to_its_bound_and_then_waits(tmp_path):
    saver, release, order = BackgroundWriter(tmp_path, max_waiting_bytes=250), threading.Event(), []

    def held(error):
        release.wait()
        order.append(error or "written")

    saver.submit(store("one"), held)
    saver.submit(store("two"), held)  # It returns while the first is still held.
    third = threading.Thread(
        target=lambda: (saver.submit(store("three"), order.append), order.append("accepted"))
    )
    third.start()
    third.join(0.2)
    release.set()
    third.join()
    saver.drain()
    assert order[0] == "written" and len(list(tmp_path.glob("*/a.safetensors"))) == 3
