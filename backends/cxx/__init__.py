"""The C++ that HIP and CUDA have in common."""
