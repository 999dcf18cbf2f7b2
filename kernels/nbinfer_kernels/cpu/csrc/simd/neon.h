/* What NEON offers with or without the dot-product extension. */
#define LANES 4
#define FLOAT_TILE_ROWS 6
#include "types.h"

INLINE vf fused(vf a, vf b, vf c) { return (vf)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE vf maximum(vf a, vf b) { return (vf)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE float lane_sum(vf v) { return vaddvq_f32((float32x4_t)v); }
INLINE float lane_max(vf v) { return vmaxvq_f32((float32x4_t)v); }
INLINE vf load_f16(const void *from) { return (vf)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))); }
INLINE vu load_u16(const void *from) { return (vu)vmovl_u16(vreinterpret_u16_u8(vld1_u8(from))); }

INLINE vu look_up_bytes(const uint8_t *table, vu codes) { return (vu)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)codes); }

INLINE vu load_u8(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return (vu)vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(word)))));
}

INLINE vf load_fp8(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    int16x4_t halves = vget_low_s16(vshll_n_s8(vreinterpret_s8_u32(vdup_n_u32(word)), 7));
    return (vf)vcvt_f32_f16(vreinterpret_f16_s16(vand_s16(halves, vdup_n_s16(~0x4000))));
}

INLINE void store_i8(void *to, vi v) {
    int16x4_t halves = vmovn_s32((int32x4_t)v);
    uint32_t word = vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(halves, halves))), 0);
    memcpy(to, &word, sizeof word);
}

INLINE void store_block(void *to, const vi *v) {
    UNROLL for (int i = 0; i < BLOCK / LANES; i += 4) {
        int16x8_t low = vuzp1q_s16((int16x8_t)v[i], (int16x8_t)v[i + 1]);
        int16x8_t high = vuzp1q_s16((int16x8_t)v[i + 2], (int16x8_t)v[i + 3]);
        vst1q_s8((int8_t *)to + i * LANES, vuzp1q_s8((int8x16_t)low, (int8x16_t)high));
    }
}
