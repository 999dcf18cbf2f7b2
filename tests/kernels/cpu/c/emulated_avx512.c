/* The AVX-512 source named by SOURCE, with its intrinsics emulated on AVX2 by SIMDe. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include "common.h"

#undef TARGET_BEGIN
#undef TARGET_END
#define TARGET_BEGIN(features)
#define TARGET_END

/* SIMDe 0.7 gives this alias the wrong arguments, and lacks the rest. */
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#define FROM_HALVES(type, low, high)                                                                                   \
    ((union {                                                                                                          \
         __typeof__(low) halves[2];                                                                                    \
         type whole;                                                                                                   \
     }){{low, high}}                                                                                                   \
         .whole)
#define WIDEN_256(type, widen, v)                                                                                      \
    FROM_HALVES(type, widen(_mm256_castsi256_si128(v)), widen(_mm256_extracti128_si256(v, 1)))

#ifndef _mm512_cvtph_ps
#define _mm512_cvtph_ps(v) WIDEN_256(simde__m512, _mm256_cvtph_ps, v)
#endif
#ifndef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32(v) WIDEN_256(simde__m512i, _mm256_cvtepu16_epi32, v)
#endif
#ifndef _mm512_cvtepu8_epi32
#define _mm512_cvtepu8_epi32(v)                                                                                        \
    FROM_HALVES(simde__m512i, _mm256_cvtepu8_epi32(v), _mm256_cvtepu8_epi32(_mm_srli_si128(v, 8)))
#endif
#ifndef _mm512_reduce_add_ps
#define _mm512_reduce_add_ps(v)                                                                                        \
    ({                                                                                                                 \
        float sum = 0;                                                                                                 \
        for (int i = 0; i < 16; i++) sum += (v)[i];                                                                    \
        sum;                                                                                                           \
    })
#endif
#ifndef _mm512_reduce_max_ps
#define _mm512_reduce_max_ps(v)                                                                                        \
    ({                                                                                                                 \
        float top = (v)[0];                                                                                            \
        for (int i = 1; i < 16; i++) top = fmaxf(top, (v)[i]);                                                         \
        top;                                                                                                           \
    })
#endif

#include SOURCE
