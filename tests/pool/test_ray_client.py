"""A program outside the cluster, and a Ray Client server on loopback."""

import json
import socket
import subprocess
import sys
from importlib.util import find_spec

import ray

from tests.assets import eventually, expected, missing
from tests.hard_text import prose
from tests.jobs import parts, run, write_jsonl
from tests.small_tokenizers import small

TEXTS = ["the tide", prose(150_000), prose(600_000)]

PROGRAM = """
import asyncio, json, os, signal, sys, ray
address, tokenizer, source, output = sys.argv[1:]
ray.init(address, log_to_driver=False)
import pyarrow as pa, raytok

texts = [json.loads(line)["text"] for line in open(source)]
settings = raytok.Settings(cuda_emulator=True, local_bytes=0)
with raytok.Pool(tokenizer, 1, 1, name="afar", settings=settings) as pool:
    refs = list(map(pool.encode, texts))
    assert set(pool.as_completed(refs)) == set(refs)
    assert ray.get(pool.decode(refs[0], True)) == texts[0]
    try:
        sys.exit(ray.get(pool.decode([10**6])))
    except raytok.InputError:
        pass
    results = [
        [ids.tolist() for ids in ray.get(refs)],
        ray.get(pool.encode_batch(texts[:2])).to_pylist(),
        [asyncio.run(pool.encode_async(text)).tolist() for text in texts[:2]],
        pool.encode_dataset(pa.table({"text": texts[:2]}))["input_ids"].to_pylist(),
    ]
    assert pool.metrics()["bytes"]["cuda"] >= len(texts[2])
    pool.encode_files(source, output, shard_bytes=100_000)
ray.shutdown()

pool = raytok.Pool.connect("afar", address=address)
results.append([ray.get(pool.encode(texts[0])).tolist()])
pool.shutdown()

with raytok.Pool(tokenizer, 0, 1, max_cpu_workers=2, address=address) as pool:
    os.kill(pool.metrics()["workers"][0]["pid"], signal.SIGKILL)
    in_a_task = ray.remote(lambda pool, text: ray.get(pool.encode(text)).tolist())
    results.append([ray.get(in_a_task.remote(pool, texts[0]))])
print(json.dumps(results))
"""


def test_a_pool_its_futures_and_its_file_jobs_work_through_ray_client(cluster, tmp_path):
    if not find_spec("grpc"):
        missing("ray[client]")
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    serve = [sys.executable, "-m", "ray.util.client.server", "--mode=legacy"]
    serve += [
        f"--host={host}",
        f"--port={port}",
        "--address",
        ray.get_runtime_context().gcs_address,
    ]
    source, out = write_jsonl(tmp_path / "in.jsonl", TEXTS), tmp_path / "out"
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("Starting Ray Client server" in line for line in server.stderr)
            program = sys.executable, "-c", PROGRAM, f"ray://{host}:{port}"
            printed = subprocess.check_output([*program, small("plain"), source, out], timeout=300)
        finally:
            server.kill()
    ids = expected(small("plain"), TEXTS)
    assert json.loads(printed) == [ids, *[ids[:2]] * 3, *[ids[:1]] * 2]
    run(source, tmp_path / "alone", shard_bytes=100_000)
    assert parts(out) == parts(tmp_path / "alone")
    eventually(lambda: not ray.util.list_named_actors(all_namespaces=True))
