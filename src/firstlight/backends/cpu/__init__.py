"""The native back end: a tape of C++ kernels, played in one call."""
