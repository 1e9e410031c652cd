"""The kernels that Inductor writes for a GPU, run with real numbers in Triton's interpreter, against eager mode."""
