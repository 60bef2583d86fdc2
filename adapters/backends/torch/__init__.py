"""PyTorch: a module is exported to a graph of ATen operations, which then runs in JAX."""
