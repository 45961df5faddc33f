"""The CUDA engine. The tokenizer is data (`tables`), and the kernels are generic."""
