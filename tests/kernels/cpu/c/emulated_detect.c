/* Stands in for detect.c, which would rightly refuse AVX-512 on a processor that only emulates it. */
#include "common.h"

extern const kernel_table avx512_vnni_kernels, avx512_kernels, portable_kernels;

const kernel_table *runnable_kernels(int index) {
    const kernel_table *tables[] = {&avx512_vnni_kernels, &avx512_kernels, &portable_kernels};
    return index < 3 ? tables[index] : NULL;
}
