#include "../common.h"

#ifdef __x86_64__
#include <immintrin.h>
TARGET_BEGIN("avx512f,avx512bw,avx512dq,avx512vnni,fma")
#define DOT_BITS 8
#define DOTS_IN_16_BITS 0
#include "avx512.h"

typedef __m512i dots;

INLINE dots add_dots(dots sum, vu codes, const int8_t *block, int quad) {
    const vu x = splat_quad(block, quad);
    return _mm512_dpbusd_epi32(sum, (__m512i)codes, (__m512i)x);
}

INLINE vi dots_total(dots sum) { return (vi)sum; }

#include "../ops/all.h"
TARGET_END
const kernel_table avx512_vnni_kernels = KERNEL_TABLE("avx512-vnni");
#endif
