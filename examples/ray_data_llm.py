"""Give a Ray Data pipeline the `tokenized_prompt` column that `ray.data.llm` consumes.

Apply to `prompts` a processor that has `chat_template_stage=False, tokenize_stage=False`.
"""

import ray.data

import raytok

with raytok.Pool("openai-community/gpt2") as pool:
    questions = ray.data.from_items([{"prompt": "High water"}, {"prompt": "Low water"}])
    prompts = pool.encode_dataset(questions, column="prompt").rename_columns(
        {"input_ids": "tokenized_prompt"}
    )
    for row in prompts.iter_rows():
        print(row["prompt"], "->", [int(token) for token in row["tokenized_prompt"]])
