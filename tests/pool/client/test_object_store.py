"""Results that a caller keeps must not stay mapped, or a small object store would fill."""

import asyncio

import numpy as np
import pyarrow as pa
import pytest
import ray

from raytok import Pool
from tests.assets import expected
from tests.hard_text import prose
from tests.small_tokenizers import small

pytestmark = pytest.mark.slow

STORE_BYTES = 80 << 20
TEXT = prose(1_000_000)


@pytest.fixture(scope="module")
def pool():
    ray.init("local", num_cpus=2, object_store_memory=STORE_BYTES, include_dashboard=False)
    with Pool(small("plain"), 0, 1) as pool:
        yield pool
    ray.shutdown()


def is_in_shared_memory(ids):
    with open("/proc/self/maps") as maps:
        shared = [line.split()[0].split("-") for line in maps if line.split()[1].endswith("s")]
    return any(int(start, 16) <= ids.ctypes.data < int(stop, 16) for start, stop in shared)


def test_a_table_may_have_more_ids_than_the_object_store_holds(pool):
    [wanted] = np.array(expected(small("plain"), [TEXT]), np.int32)
    table = pa.table({"text": [TEXT] * (2 * STORE_BYTES // wanted.nbytes)})
    rows = [row.values.to_numpy() for row in pool.encode_dataset(table)["input_ids"]]
    assert len(rows) == len(table) and all(np.array_equal(row, wanted) for row in rows)
    assert not any(map(is_in_shared_memory, rows))


def test_only_a_ref_gives_ids_that_are_mapped(pool):
    assert is_in_shared_memory(np.asarray(ray.get(pool.encode(TEXT))))
    assert not is_in_shared_memory(np.asarray(asyncio.run(pool.encode_async(TEXT))))
