"""raytok inside other programs: vLLM, transformers, and anything that speaks HTTP."""
