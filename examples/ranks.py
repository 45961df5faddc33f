"""Encode a prompt once, and hand the one ref to every tensor-parallel rank."""

import numpy as np
import ray

import raytok


@ray.remote(num_cpus=0)
class Rank:
    def prefill(self, ids: raytok.TokenIds) -> tuple[int, bool]:
        array = np.asarray(ids)  # or torch.from_dlpack(ids): a view of the object store, no copy
        return len(array), array.flags.owndata


with raytok.Pool("openai-community/gpt2") as pool:
    ranks = [Rank.remote() for _ in range(2)]
    ref = pool.encode("The tide is in. " * 20_000)
    print(ray.get([rank.prefill.remote(ref) for rank in ranks]))
