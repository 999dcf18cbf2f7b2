/* Which instruction sets this processor can run. */
#include <pthread.h>

#include "common.h"

extern const kernel_table portable_kernels, avx2_kernels, avx512_kernels, avx512_vnni_kernels, neon_kernels,
    neon_dotprod_kernels;

static const kernel_table *runnable[4];
static int runnable_count;

static void add(const kernel_table *kernels) { runnable[runnable_count++] = kernels; }

#if defined(__x86_64__)
#include <cpuid.h>

static bool has_all(unsigned flags, unsigned wanted) { return (flags & wanted) == wanted; }

static void add_vector_sets(void) {
    enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6, VNNI = 1 << 11 };
    unsigned eax, ebx, ecx, edx, saved_state;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !has_all(ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return;
    /* The operating system must also preserve the wide registers. */
    __asm__ volatile("xgetbv" : "=a"(saved_state), "=d"(edx) : "c"(0));
    if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return;
    if (!has_all(saved_state, YMM_STATE) || !has_all(ebx, bit_AVX2)) return;
    if (has_all(saved_state, ZMM_STATE) && has_all(ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ)) {
        if (has_all(ecx, VNNI)) add(&avx512_vnni_kernels);
        add(&avx512_kernels);
    }
    add(&avx2_kernels);
}

#elif defined(__aarch64__)
#ifdef __linux__
#include <sys/auxv.h>
#endif

static void add_vector_sets(void) {
#if defined(__ARM_FEATURE_DOTPROD)
    add(&neon_dotprod_kernels);
#elif defined(HAVE_NEON_DOTPROD) && defined(__linux__)
    enum { ASIMDDP = 1 << 20 };
    if (getauxval(AT_HWCAP) & ASIMDDP) add(&neon_dotprod_kernels);
#endif
    add(&neon_kernels);
}

#else
static void add_vector_sets(void) {}
#endif

static void detect(void) {
    add_vector_sets();
    add(&portable_kernels);
}

const kernel_table *runnable_kernels(int index) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, detect);
    return index >= 0 && index < runnable_count ? runnable[index] : NULL;
}
