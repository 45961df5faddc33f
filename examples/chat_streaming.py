"""Encode a chat, and turn the generated ids into text as they come."""

import raytok

tokenizer = raytok.Tokenizer.load("HuggingFaceTB/SmolLM2-135M-Instruct")
prompt = tokenizer.encode_chat([{"role": "user", "content": "When is high water?"}])
generated = tokenizer.encode("At six 🌊<|im_end|>")  # in place of a model

streamer = tokenizer.streamer(prompt, skip_special_tokens=True)
for token in generated:
    print(streamer.put(token), end="", flush=True)
print(streamer.finish())
