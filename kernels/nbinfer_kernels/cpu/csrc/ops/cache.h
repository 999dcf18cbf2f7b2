/* The bytes of the cache: storing tokens, quantizing pages, and converting either back to float32.
 *
 * Keys are transposed, so that scores need no horizontal sum and both halves of a page are matrices whose rows share a
 * quantization range. A raw block is keys [head_size, raw_tokens], then values [raw_tokens, head_size]. A quantized
 * block is keys [head_size, PAGE], then values [PAGE, head_size], each as codes, then its rows' steps, then their lows.
 * 4-bit codes are [rows / WORD_CODES, columns] words like those of a weight's plane, ready for byte dot products. */

#define FLOAT16_MAX 65504.0f
#define BFLOAT16_MAX 0x1.fep127f

/* A page in float32. */
typedef struct {
    float *keys;   /* [head_size, PAGE] */
    float *values; /* [PAGE, stride] */
    int64_t stride;
} float_page;

INLINE float_page scratch_page(const cache_job *job, int worker) {
    float *scratch = job->scratch + worker * job->scratch_floats;
    int64_t stride = padded_head_size(job->layout);
    return (float_page){scratch, scratch + PAGE * stride, stride};
}

INLINE uint8_t *block_at(const cache_job *job, int64_t block, int64_t kv_head) {
    return job->step->cache + (block * job->layout->kv_heads + kv_head) * job->layout->block_bytes;
}

INLINE uint8_t *listed_block(const cache_job *job, int64_t entry, int64_t kv_head) {
    return block_at(job, job->step->blocks[entry], kv_head);
}

INLINE int64_t quant_key_bytes(const nb_layout *layout) { return layout->head_size * (PAGE * layout->bits / 8 + 4); }

/* A value that its type cannot hold must fail the request. Infinity would not: a score of -inf only hides its key. */
INLINE vf nan_beyond(vf v, float limit) { return choose(magnitude(v) > limit, splat(NAN), v); }

/* The bits of the nearest float16, ties to even, for values within its range or NaN. */
INLINE vu float16_bits(vf v) {
    vu size = (vu)magnitude(v), sign = ((vu)v ^ size) >> 16;
    vu normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    /* The last place of 0.5 is worth one float16 subnormal, so the addition does the rounding. */
    vu subnormal = (vu)((vf)size + 0.5f) - (vu)splat(0.5f);
    vu bits = (vu)choose((vf)size < 0x1p-14f, (vf)subnormal, (vf)normal);
    return ((bits | (vu)(v != v)) & 0x7fff) | sign;
}

INLINE vu bfloat16_bits(vf v) { return (((vu)v + 0x7fff + ((vu)v >> 16 & 1)) | (vu)(v != v)) >> 16; }

INLINE void store_16(uint8_t *to, int64_t stride, vu bits) {
    for (int lane = 0; lane < LANES; lane++) {
        uint16_t half = (uint16_t)bits[lane];
        memcpy(to + 2 * lane * stride, &half, sizeof half);
    }
}

INLINE void narrow(uint8_t *to, int64_t stride, const float *from, int64_t count, int dtype) {
    for (int64_t i = 0; i < count; i += LANES, to += LANES * stride * dtype_bytes(dtype)) {
        if (dtype == NB_FLOAT16) {
            store_16(to, stride, float16_bits(nan_beyond(load(from + i), FLOAT16_MAX)));
        } else if (dtype == NB_BFLOAT16) {
            store_16(to, stride, bfloat16_bits(nan_beyond(load(from + i), BFLOAT16_MAX)));
        } else {
            float kept[LANES];
            store(kept, nan_beyond(load(from + i), FLT_MAX));
            for (int lane = 0; lane < LANES; lane++) memcpy(to + 4 * lane * stride, kept + lane, 4);
        }
    }
}

static void store_tokens(const void *untyped, int64_t index, int worker) {
    const cache_job *job = untyped;
    const nb_layout *layout = job->layout;
    const nb_span *span = job->step->spans + index / layout->kv_heads;
    const int64_t kv_head = index % layout->kv_heads, size = layout->head_size, bytes = dtype_bytes(layout->dtype);
    for (int64_t r = 0; r < span->rows; r++) {
        int64_t token = span->position % PAGE + r, slot = token % layout->raw_tokens;
        uint8_t *block = listed_block(job, span->raw + token / layout->raw_tokens, kv_head);
        const float *key = job->step->qkv + (span->row + r) * qkv_width(layout) + (layout->heads + kv_head) * size;
        narrow(block + slot * bytes, layout->raw_tokens, key, size, layout->dtype);
        narrow(block + (layout->raw_tokens + slot) * size * bytes, 1, key + layout->kv_heads * size, size,
               layout->dtype);
    }
}

INLINE void convert_matrix(float *to, int64_t stride, const uint8_t *from, int64_t rows, int64_t columns,
                           const int dtype) {
    const int64_t bytes = dtype_bytes(dtype);
    if (columns >= LANES) {
        for (int64_t r = 0; r < rows; r++, to += stride)
            for (int64_t c = 0; c < columns; c += LANES, from += LANES * bytes) store(to + c, load_as(dtype, from));
        return;
    }
    /* The keys of a raw block with 4 or 8 tokens: a vector spans several rows. */
    for (int64_t r = 0; r < rows; from += LANES * bytes) {
        float wide[LANES];
        store(wide, load_as(dtype, from));
        for (int64_t lane = 0; lane < LANES; r++)
            for (int64_t c = 0; c < columns; c += 4, lane += 4)
                memcpy(to + r * stride + c, wide + lane, 4 * sizeof(float));
    }
}

INLINE void read_raw_as(float_page page, const nb_layout *layout, const uint8_t *block, int64_t token,
                         const int dtype) {
    const int64_t size = layout->head_size, tokens = layout->raw_tokens;
    if (tokens == PAGE) /* a constant lets the compiler unroll the common case */
        convert_matrix(page.keys, PAGE, block, size, PAGE, dtype);
    else
        convert_matrix(page.keys + token, PAGE, block, size, tokens, dtype);
    block += size * tokens * dtype_bytes(dtype);
    convert_matrix(page.values + token * page.stride, page.stride, block, tokens, size, dtype);
}

/* Fill the page from `token` on with the tokens of one raw block. */
static void read_raw(float_page page, const nb_layout *layout, const uint8_t *block, int64_t token) {
    if (layout->dtype == NB_FLOAT16)
        read_raw_as(page, layout, block, token, NB_FLOAT16);
    else if (layout->dtype == NB_BFLOAT16)
        read_raw_as(page, layout, block, token, NB_BFLOAT16);
    else
        read_raw_as(page, layout, block, token, NB_FLOAT32);
}

/* The span's own page, at least as far as its last row. */
static void read_own_page(float_page page, const cache_job *job, const nb_span *span, int64_t kv_head) {
    int64_t entry = span->raw;
    for (int64_t token = 0; token < span->position % PAGE + span->rows; token += job->layout->raw_tokens)
        read_raw(page, job->layout, listed_block(job, entry++, kv_head), token);
}

INLINE void dequantize_matrix(float *to, int64_t stride, const uint8_t *codes, int64_t rows, int64_t columns,
                              int bits) {
    const uint8_t *ranges = codes + rows * columns * bits / 8;
    float steps[2 * MAX_HEAD_SIZE];
    const float *lows = steps + rows;
    for (int64_t i = 0; i < 2 * rows; i += LANES) store(steps + i, load_f16(ranges + 2 * i));
    if (bits == 8) {
        for (int64_t r = 0; r < rows; r++, to += stride) {
            vf step = splat(steps[r]), low = splat(lows[r]);
            for (int64_t c = 0; c < columns; c += LANES, codes += LANES)
                store(to + c, fused(to_float((vi)load_u8(codes)), step, low));
        }
        return;
    }
    for (int64_t r = 0; r < rows; r += WORD_CODES, to += WORD_CODES * stride) {
        for (int64_t c = 0; c < columns; c += LANES, codes += sizeof(vu)) {
            const vu words = (vu)load(codes);
            UNROLL for (int k = 0; k < WORD_CODES; k++) {
                vf code = to_float((vi)(words >> nibble_shift(k) & 15));
                store(to + k * stride + c, fused(code, splat(steps[r + k]), splat(lows[r + k])));
            }
        }
    }
}

static void dequantize_page(float_page page, const nb_layout *layout, const uint8_t *block) {
    dequantize_matrix(page.keys, PAGE, block, layout->head_size, PAGE, layout->bits);
    dequantize_matrix(page.values, page.stride, block + quant_key_bytes(layout), PAGE, layout->head_size, layout->bits);
}

/* Store `value` as a float16, and return what was stored. */
INLINE float keep_float16(uint8_t *to, float value) {
    uint8_t halves[2 * LANES];
    store_16(halves, 1, float16_bits(splat(value)));
    memcpy(to, halves, 2);
    return load_f16(halves)[0];
}

/* The first `skipped` columns take no part in a row's range. */
static void quantize_matrix(uint8_t *codes, float *from, int64_t stride, int64_t rows, int64_t columns, int64_t skipped,
                            int bits) {
    const float top = (float)((1 << bits) - 1);
    uint8_t *steps = codes + rows * columns * bits / 8, *lows = steps + 2 * rows;
    for (int64_t r = 0; r < rows; r++, from += stride) {
        /* Readers take the sinks from their raw block, so any value within the range may stand in for them. */
        for (int64_t c = 0; c < skipped; c++) from[c] = from[skipped];
        vf highest = splat(-INFINITY), negated_lowest = highest, zero_unless_nan = {0};
        for (int64_t c = 0; c < columns; c += LANES) {
            vf v = nan_beyond(load(from + c), FLOAT16_MAX);
            store(from + c, v);
            highest = maximum(highest, v);
            negated_lowest = maximum(negated_lowest, -v);
            zero_unless_nan += v * 0.0f;
        }
        float low = keep_float16(lows + 2 * r, lane_sum(zero_unless_nan) - lane_max(negated_lowest));
        float step = keep_float16(steps + 2 * r, (lane_max(highest) - low) / top);

        for (int64_t c = 0; c < columns; c += LANES) {
            vf level = (load(from + c) - low) / step;
            level = choose((level > 0.0f) & (level < INFINITY), choose(level > top, splat(top), level), (vf){0});
            vu code = (vu)(level + ROUNDER) & 255;
            if (bits == 8) {
                store_i8(codes + r * columns + c, (vi)(code << 24) >> 24);
                continue;
            }
            uint8_t *words = codes + 4 * (r / WORD_CODES * columns + c);
            store(words, (vf)(code << nibble_shift(r % WORD_CODES) | (r % WORD_CODES ? (vu)load(words) : (vu){0})));
        }
    }
}

static void quantize_page(const void *untyped, int64_t index, int worker) {
    const cache_job *job = untyped;
    const nb_layout *layout = job->layout;
    const nb_span *span = job->step->spans + index / layout->kv_heads;
    if (!span->rows || span->position % PAGE + span->rows < PAGE) return;
    const int64_t kv_head = index % layout->kv_heads, number = span->position / PAGE;
    float_page page = scratch_page(job, worker);
    read_own_page(page, job, span, kv_head);
    uint8_t *block = listed_block(job, span->history + number, kv_head);
    quantize_matrix(block, page.keys, PAGE, layout->head_size, PAGE, number ? 0 : layout->raw_tokens, layout->bits);
    quantize_matrix(block + quant_key_bytes(layout), page.values, page.stride, PAGE, layout->head_size, 0,
                    layout->bits);
}
