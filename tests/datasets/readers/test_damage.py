"""A damaged file is refused, and never gives fewer or other rows."""

import pyarrow as pa
import pytest

from raytok import DatasetError
from raytok.datasets.options import JobOptions
from raytok.datasets.plan.inputs import expand
from raytok.datasets.readers.lines import TextStream
from tests.assets import expected
from tests.file_bytes import COMPRESSORS, jsonl, parquet, save
from tests.hard_text import prose
from tests.jobs import read_ids, run
from tests.small_tokenizers import small

TEXTS = [prose(100, seed) for seed in range(10)]
LINES = [jsonl([{"text": text}]).encode() for text in TEXTS]


def streams(compression):
    return [COMPRESSORS[compression](line) for line in LINES]


def changed(content, at):
    return content[:at] + bytes([content[at] ^ 0x15]) + content[at + 1 :]


@pytest.mark.parametrize(
    ("compression", "padding"), [("xz", 4), ("gz", 4), *((name, 0) for name in COMPRESSORS)]
)
def test_every_stream_of_a_file_is_read(tmp_path, out, compression, padding):
    content = b"".join(stream + bytes(padding) for stream in streams(compression))
    run(save(tmp_path / f"a.jsonl.{compression}", content), out)
    assert read_ids(out) == expected(small("plain"), TEXTS)


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_a_later_stream_that_begins_badly_is_refused(tmp_path, out, compression):
    first, second, *others = streams(compression)
    content = b"".join([first, changed(second, 1), *others])
    with pytest.raises(DatasetError, match=rf"a\.jsonl\.{compression}: cannot be read"):
        run(save(tmp_path / f"a.jsonl.{compression}", content), out, skip_bad_rows=True)


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_no_changed_byte_and_no_cut_in_a_later_stream_goes_unseen(tmp_path, compression):
    def read(content):
        [file] = expand(save(tmp_path / f"a.jsonl.{compression}", content), None)
        try:
            return TextStream(file, JobOptions()).read_all()
        except Exception:
            return None

    first, second = streams(compression)[:2]
    whole = LINES[0] + LINES[1]
    assert read(first + second) == whole
    for at in range(len(second)):
        assert read(first + changed(second, at)) in (None, whole)  # gzip checks no date
        assert at == 0 or read(first + second[:at]) is None


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_a_compressed_file_of_no_bytes_is_a_failed_download(tmp_path, out, compression):
    save(tmp_path / "in" / f"a.jsonl.{compression}", streams(compression)[0])
    save(tmp_path / "in" / f"b.jsonl.{compression}", b"")
    with pytest.raises(DatasetError, match=r"b\.jsonl.*it has no bytes"):
        run(tmp_path / "in", out)


def test_a_parquet_page_that_fails_its_checksum_is_refused(tmp_path, out):
    table = pa.table({"text": ["High water", "Low water"]})
    content = parquet(table, compression="none", write_page_checksum=True, write_statistics=False)
    with pytest.raises(DatasetError, match=r"a\.parquet: .*checksum"):
        run(save(tmp_path / "a.parquet", content.replace(b"High", b"Sigh")), out)
    run(save(tmp_path / "a.parquet", content), out, overwrite=True)
    assert read_ids(out) == expected(small("plain"), ["High water", "Low water"])
