#include "../common.h"

#ifdef HAVE_NEON_DOTPROD
#include <arm_neon.h>

#if defined(__ARM_FEATURE_DOTPROD)
/* The whole build has it already, as on Apple silicon. */
#elif defined(__clang__)
TARGET_BEGIN("dotprod")
#else
TARGET_BEGIN("arch=armv8.2-a+dotprod")
#endif
#include "neon.h"

typedef int32x4_t dots;

INLINE dots add_dots(dots sum, vu codes, vu x) { return vdotq_s32(sum, (int8x16_t)codes, (int8x16_t)x); }
INLINE vi dots_total(dots sum) { return (vi)sum; }

#include "../ops/all.h"
#if defined(__clang__) && !defined(__ARM_FEATURE_DOTPROD)
TARGET_END
#endif
const kernel_table neon_dotprod_kernels = KERNEL_TABLE("neon-dotprod");
#endif
