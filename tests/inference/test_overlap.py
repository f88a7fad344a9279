import threading
from itertools import count, repeat

import pytest

from finetune.inference.overlap import overlap


def test_all_four_stages_work_at_once():
    meeting, written = threading.Barrier(4, timeout=30), []

    def stage(place):
        def step(item):
            if item == 3 - place:
                meeting.wait()
            return item

        return step

    overlap(map(stage(0), range(9)), stage(1), stage(2), lambda items: written.extend(map(stage(3), items)))
    assert written == list(range(9))


@pytest.mark.parametrize("failing", range(4))
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_in_any_stage_stops_them_all_and_is_not_taken_for_the_end(failing, error):
    read, finished, threads = count(), [], threading.active_count()

    def stage(place):
        def step(item):
            if (place, item) == (failing, 5):
                raise error
            return item

        return step

    with pytest.raises(error):
        overlap(map(stage(0), read), stage(1), stage(2), lambda items: finished.append(list(map(stage(3), items))))
    assert not finished and threading.active_count() == threads
    assert next(read) <= 5 + 7  # Reading ran only a few items ahead.


def test_a_reader_that_waits_for_work_is_stopped():
    with pytest.raises(ZeroDivisionError):
        overlap(repeat(None), int, int, lambda items: 1 / 0)
