"""Makes the benchmarks' text from Debian 12's packages, which are downloaded but not installed.

The 77 MB: prose.parquet is the Python and Linux manuals, code.parquet is this Python's standard
library, and multilingual.parquet is the translations of the Debian Administrator's Handbook and of
the Linux manual.
"""

import argparse
import html
import json
import random
import re
import subprocess
import sysconfig
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import harness

LARGE_PARTS = 8
MIN_TRANSLATED_BYTES_PER_CHARACTER = 1.02  # a page below that has been left in English


@contextmanager
def package(name):
    """Its files, as an archive that can be read once."""
    with tempfile.TemporaryDirectory() as folder:
        if subprocess.run(["apt-get", "download", "-qq", name], cwd=folder).returncode:
            raise SystemExit(f"{name} is a package of Debian 12; there, run apt-get update first")
        command = ["dpkg-deb", "--fsys-tarfile", *Path(folder).glob("*.deb")]
        with (
            subprocess.Popen(command, stdout=subprocess.PIPE) as unpacking,
            tarfile.open(fileobj=unpacking.stdout, mode="r|") as archive,
        ):
            yield archive


def files_in(archive, pattern):
    for member in archive:
        if member.isfile() and re.search(pattern, member.name):
            yield Path(member.name), archive.extractfile(member).read()


def as_texts(files):
    """By path, without the files that are empty or not UTF-8."""
    decoded = ((path, content.decode(errors="replace")) for path, content in files)
    return {path: text for path, text in decoded if text and "\ufffd" not in text}


def pages(name, pattern):
    with package(name) as archive:
        return as_texts(sorted(files_in(archive, pattern)))


def standard_library():
    paths = sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py"))
    return as_texts((p, p.read_bytes()) for p in paths if "site-packages" not in p.parts)


def plain_text(page):
    return re.sub(r"\n\s*\n", "\n\n", html.unescape(re.sub("<[^>]+>", "", page)))


def write_parquet(table, path):
    pq.write_table(table, path, compression="zstd", row_group_size=512)
    print(f"{path}: {len(table)} documents, {harness.size_of(table['text'].to_pylist()):,} bytes")


def write_corpora(folder):
    sources = r"/html/_sources/.*\.txt$"
    manuals = pages("linux-doc-6.1", sources) | pages("python3.11-doc", sources)
    foreign = [manuals.pop(path) for path in list(manuals) if "translations" in path.parts]
    foreign += map(plain_text, pages("debian-handbook", r"/html/[^/]+/[^/]+\.html$").values())
    corpora = {
        "prose": list(manuals.values()),
        "code": list(standard_library().values()),
        "multilingual": [
            text
            for text in foreign
            if len(text.encode()) > MIN_TRANSLATED_BYTES_PER_CHARACTER * len(text)
        ],
    }
    for name, texts in corpora.items():
        random.Random(0).shuffle(texts)
        write_parquet(pa.table({"text": texts}), folder / f"{name}.parquet")


def write_large_corpus(folder):
    with package("linux-source-6.1") as outer:
        inner = next(member for member in outer if member.name.endswith("source-6.1.tar.xz"))
        with tarfile.open(fileobj=outer.extractfile(inner), mode="r|xz") as archive:
            # AMD's register headers are generated, and would be a third of the text.
            texts = as_texts(files_in(archive, "^(?!.*drivers/gpu/drm/amd/include)"))
    paths = {text: path for path, text in texts.items() if not text.isspace()}  # each text once
    rows = [{"id": str(path), "text": text} for text, path in paths.items()]
    random.Random(0).shuffle(rows)
    for number in range(LARGE_PARTS):
        part, stem = rows[number::LARGE_PARTS], folder / f"part-{number}"
        write_parquet(pa.Table.from_pylist(part), f"{stem}.parquet")
        with open(f"{stem}.jsonl", "wb") as plain, pa.output_stream(f"{stem}.jsonl.zst") as packed:
            for row in part:
                plain.write(line := f"{json.dumps(row, ensure_ascii=False)}\n".encode())
                packed.write(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--large",
        action="store_true",
        help="instead, 900 MB of Linux's source with no repeats, as JSON Lines, zstd and Parquet",
    )
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    (write_large_corpus if arguments.large else write_corpora)(arguments.folder)


if __name__ == "__main__":
    main()
