from types import SimpleNamespace

import pytest
from ray.exceptions import ActorUnavailableError, RayTaskError, TaskCancelledError

from raytok import InputError
from raytok.pool.client.dispatcher import NoWorker
from raytok.pool.client.retry import MAX_ATTEMPTS, Retry

DIED = ActorUnavailableError("it died", None)


def retry(avoided, answering=("other",)):
    return Retry(SimpleNamespace(avoid=avoided.append, answering=lambda: answering), "part-00007")


def test_the_works_own_error_is_raised_and_blames_no_worker():
    with pytest.raises(InputError, match="item 3"):
        retry(avoided := []).after("a", RayTaskError("request", "", InputError("item 3")))
    assert avoided == []


def test_work_moves_on_from_failed_workers_until_too_many_have_failed():
    attempts = retry(avoided := [])
    for worker in range(MAX_ATTEMPTS - 1):
        attempts.after(worker, DIED)
    assert avoided == list(range(MAX_ATTEMPTS - 1))
    with pytest.raises(NoWorker, match="4 workers died while working on part-00007"):
        attempts.after("last", DIED)


def test_with_no_worker_left_work_waits_for_a_restart_only_once():
    attempts = retry([], answering=())
    attempts.after("a", TaskCancelledError())
    with pytest.raises(NoWorker, match="no worker is left"):
        attempts.after("a", TaskCancelledError())
