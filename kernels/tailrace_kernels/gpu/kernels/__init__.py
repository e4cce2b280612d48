"""The Triton kernels. The modules of the package above this one launch them."""
