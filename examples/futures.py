"""Encode on a pool, and collect the results with `ray.get`."""

import ray

import raytok

with raytok.Pool("openai-community/gpt2") as pool:
    refs = [pool.encode(text) for text in ("High water", " at six.")]
    ids = [token for part in ray.get(refs) for token in part]
    print(ids, ray.get(pool.decode(ids)))
