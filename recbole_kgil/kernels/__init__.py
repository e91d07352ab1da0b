"""numba kernels over NumPy arrays. They trust their arguments, and know nothing of PyTorch."""
