"""Names and globs mean in a bucket what they mean on a disk."""

import pytest
from moto.server import ThreadedMotoServer
from pyarrow import fs

from raytok.datasets.locations import without_secrets
from raytok.datasets.plan.inputs import expand
from tests.file_bytes import save

NAMES = [
    *("p-1.txt", "p-2.txt", "p-3.txt", "p-10.txt", ".p-4.txt", "a[1].txt", "high water.txt"),
    *("marée #1, 50%.txt", "day=1/a.txt", "day=2/a.txt", "day=2/deep/b.txt", "day=2/.old/a.txt"),
]


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    """The same files in a folder and in a bucket."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint, folder = f"127.0.0.1:{server.get_host_and_port()[1]}", tmp_path_factory.mktemp("in")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://{endpoint}")  # even if the options were lost
        options = f"?endpoint_override={endpoint}&scheme=http&region=us-east-1"
        url = f"s3://key:se/cret@bucket/{{}}{options}"
        system, _ = fs.FileSystem.from_uri(f"s3://k:s@bucket{options}&allow_bucket_creation=true")
        system.create_dir("bucket")
        for name in NAMES:
            save(folder / name, name)
            with system.open_output_stream(f"bucket/{name}") as file:
                file.write(name.encode())
        yield folder, url
    server.stop()


@pytest.mark.slow
@pytest.mark.parametrize(
    "pattern",
    [
        *("p-?.txt", "p-[12].txt", "p-[!1].txt", "p-[1-3]*", "*.txt", ".p*", "a[1].txt"),
        *("high water.txt", "h* w*", "marée #1, 50%.txt", "day=?/a.txt", "day=[2]", "**/a.txt"),
        *("day=2/**", "day=?/"),
    ],
)
def test_a_pattern_finds_the_same_files(places, pattern):
    folder, url = places
    on_disk = [file.open().read().decode() for file in expand(f"{folder}/{pattern}", None)]
    in_bucket = expand(url.format(pattern), None)
    assert [file.open().read().decode() for file in in_bucket] == on_disk
    assert [file.name for file in in_bucket] == [f"s3://bucket/{name}" for name in on_disk]


def test_a_wildcard_is_shown_and_a_secret_is_not():
    url = "s3://key:a/b?c@bucket/p-?.jsonl?session_token=secret&region=x"
    assert without_secrets(url) == "s3://bucket/p-?.jsonl"
