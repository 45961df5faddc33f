"""A job holds a batch at a time, and a giant document only a few times over."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.assets import folder, in_own_process
from tests.hard_text import prose
from tests.jobs import write_jsonl

pytestmark = pytest.mark.slow


def growth(source, tmp_path, **options):
    """In bytes, over a job that reads next to nothing."""
    small = write_jsonl(tmp_path / "small.jsonl", [prose(200_000)])
    output, peak = in_own_process(
        "from tests.jobs import run",
        f"job = lambda *paths: run(*paths, {str(folder('gpt2'))!r}, True, **{options})",
        f"job({str(small)!r}, {str(tmp_path / 'out')!r})",
        "open('/proc/self/clear_refs', 'w').write('5')",  # forgets the peak so far
        "print(open('/proc/self/status').read().split('VmRSS:')[1].split()[0])",
        f"job({str(source)!r}, {str(tmp_path / 'out')!r})",
    )
    return peak - 1024 * int(output)


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_text_that_a_dictionary_repeats_is_not_decoded_all_at_once(tmp_path, name):
    indices = pa.array([0] * 500, pa.int32())
    table = pa.table({"text": pa.DictionaryArray.from_arrays(indices, [prose(400_000)])})
    if name.endswith("parquet"):
        pq.write_table(table, tmp_path / name, store_schema=False)
    else:
        with pa.ipc.new_file(tmp_path / name, table.schema) as file:
            file.write(table)
    assert growth(tmp_path / name, tmp_path, format="megatron") < 120e6  # of 200 MB


@pytest.mark.parametrize("format", ["megatron", "parquet"])
def test_a_giant_line_of_json_takes_at_most_four_times_its_size(tmp_path, format):
    line = json.dumps({"text": ("The tide is out, and so are we. " * 30 + "🌊\n") * 60_000})
    (source := tmp_path / "a.jsonl").write_text(line + "\n")
    assert growth(source, tmp_path, format=format) < 4 * len(line)
