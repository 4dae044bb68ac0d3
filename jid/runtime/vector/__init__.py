"""A traced function of one trial, translated to vector code that runs several trials at once.

On a CPU, XLA gives each operation on a batch a loop of its own, and hands each small matrix to
LAPACK. Here every number of the trial becomes one vector register, with a trial in each lane, so a
step of an ODE stays in registers and a trial's matrices in the cache. LLVM compiles the result.
"""
