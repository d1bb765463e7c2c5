/* Stands in for a library that is shipped as a tarball, such as NCCL. */
static inline double kernels_add(double a, double b) { return a + b; }
