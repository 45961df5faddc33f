"""Two branches of one rollout go back and forth between a sampler and an environment."""

import ray

import raytok

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@ray.remote(num_cpus=0)
class Sampler:
    """Stands in for a model. It says a letter at a time, as no tokenizer would split the words."""

    def __init__(self):
        self.tokenizer = raytok.Tokenizer.load(MODEL)

    def sample(self, rollout, text):
        ids = [token for letter in text for token in self.tokenizer.encode(letter)]
        rollout.add_sampled([*ids, rollout.stop_ids[0]])
        return rollout


@ray.remote(num_cpus=0)
class Environment:
    def step(self, rollout):
        rollout.add_messages([{"role": "user", "content": "Are you sure?"}])
        return rollout


tokenizer = raytok.Tokenizer.load(MODEL)
sampler, environment = Sampler.remote(), Environment.remote()
start = tokenizer.rollout([{"role": "user", "content": "When is high water?"}])

branches = []
for answer in "At six.", "At noon.":
    rollout = sampler.sample.remote(start.fork(), answer)
    branches.append(sampler.sample.remote(environment.step.remote(rollout), "Yes."))

for rollout in ray.get(branches):
    learned = [token for token, flag in zip(rollout.ids, rollout.loss_mask, strict=True) if flag]
    print(f"{len(learned)} learned ids: {tokenizer.decode(learned)}")
