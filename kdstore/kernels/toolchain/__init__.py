"""What turns a kernel into machine code and calls it, and the primitives that kernels are written with."""
