/* x @ W.T straight from the packed panels that common.h describes, with x in int8 or in float32. */

enum {
    VECTORS = QUANT_PANEL_VECTORS,
    QUANT_PANEL = VECTORS * LANES,
    QUANT_TILE_ROWS = 4,
    HEADER_BYTES = 4 * QUANT_PANEL,
    STEPS = BLOCK / WORD_CODES,
    PLANE_BYTES = QUANT_PANEL * BLOCK / 2,
    PREFETCH_BYTES = 2048,
};

INLINE vf group_scales(const uint8_t *header, int vector) { return load_f16(header + 2 * vector * LANES); }
INLINE vf group_zeros(const uint8_t *header, int vector) { return group_scales(header, VECTORS + vector); }

INLINE vu plane_words(const uint8_t *plane, int step, int vector) {
    return (vu)load(plane + (step * VECTORS + vector) * sizeof(vu));
}

INLINE void prefetch_ahead(const uint8_t *stream, const int bytes) {
    UNROLL for (int line = 0; line < bytes; line += CACHE_LINE) prefetch(stream, PREFETCH_BYTES + line);
}

OUT_OF_LINE void store_panel(const linear_job *job, int64_t row, int64_t output, vf sums[][VECTORS], int rows) {
    const nb_weight *weight = job->weight;
    for (int v = 0; v < VECTORS && output < weight->outputs; v++, output += LANES) {
        int64_t count = weight->outputs - output;
        vf bias = weight->bias ? load_some(weight->bias + output, count) : (vf){0};
        for (int r = 0; r < rows; r++)
            store_some(output_row(job, row + r) + output, sums[r][v] + bias, count);
    }
}

/* Returns the sum of the rounded values. NaN or infinity makes the scale NaN, which reaches every output. */
INLINE float round_block(const float *x, int8_block *block) {
    vf largest = {0}, zero_if_finite = {0}, total = {0};
    UNROLL for (int i = 0; i < BLOCK; i += LANES) {
        largest = maximum(largest, magnitude(load(x + i)));
        zero_if_finite += load(x + i) * 0.0f;
    }
    float peak = lane_max(largest) + lane_sum(zero_if_finite);
    /* The inverse of a smaller peak could overflow. */
    float inverse = peak > 0x1p-120f ? 127 / peak : 0;
    UNROLL for (int i = 0; i < BLOCK; i += LANES) {
        vf shifted = load(x + i) * inverse + ROUNDER;
        store_i8(block->codes + i, (vi)((vu)shifted - (vu)splat(ROUNDER)));
        total += shifted - ROUNDER;
    }
    block->scale = peak * (1.0f / 127);
    return block->scale * lane_sum(total);
}

static void round_row(const void *untyped, int64_t row, int worker) {
    const linear_job *job = untyped;
    const int64_t blocks = job->weight->inputs / BLOCK, group_blocks = job->weight->group_size / BLOCK;
    const float *x = job->x + row * blocks * BLOCK;
    int8_block *rounded = job->rounded_x + row * blocks;
    for (int64_t first = 0; first < blocks; first += group_blocks) {
        float sum = 0;
        for (int64_t b = first; b < smaller(first + group_blocks, blocks); b++)
            sum += round_block(x + b * BLOCK, rounded + b);
        rounded[first].group_sum = sum;
    }
}

INLINE vu splat_word(const int8_t *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return word + (vu){0};
}

/* Add one plane's dot products with a block of each row, times `place`, to the group's sums. */
INLINE void add_plane(vf sums[][VECTORS], const uint8_t *plane, const int8_block *x, int64_t stride, const float place,
                      const int rows) {
    dots products[QUANT_TILE_ROWS][VECTORS];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < VECTORS; v++) products[r][v] = (dots){0};
    UNROLL for (int quad = 0; quad < 2 * STEPS; quad++) {
        vu codes[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++)
            codes[v] = plane_words(plane, quad / 2, v) >> (quad % 2 * 4) & 0x0f0f0f0f;
        UNROLL for (int r = 0; r < rows; r++) {
            vu inputs = splat_word(x[r * stride].codes + 4 * quad);
            UNROLL for (int v = 0; v < VECTORS; v++) products[r][v] = add_dots(products[r][v], codes[v], inputs);
        }
    }
    UNROLL for (int r = 0; r < rows; r++) {
        vf scale = splat(x[r * stride].scale * place);
        UNROLL for (int v = 0; v < VECTORS; v++)
            sums[r][v] = fused(to_float(dots_total(products[r][v])), scale, sums[r][v]);
    }
}

/* A group adds scale * (codes . x - zero * sum(x)), so a zero need not be an integer. */
INLINE void int8_tile(const linear_job *job, const uint8_t *stream, int64_t row, int64_t output, const int rows,
                      const int planes) {
    const int64_t blocks = job->weight->inputs / BLOCK, group_blocks = job->weight->group_size / BLOCK;
    const int8_block *x = job->rounded_x + row * blocks;
    vf sums[QUANT_TILE_ROWS][VECTORS], group[QUANT_TILE_ROWS][VECTORS];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = (vf){0};

    for (int64_t left = blocks; left > 0; left -= group_blocks) {
        const uint8_t *header = stream;
        prefetch_ahead(header, HEADER_BYTES);
        stream += HEADER_BYTES;
        UNROLL for (int v = 0; v < VECTORS; v++) UNROLL for (int r = 0; r < rows; r++)
            group[r][v] = -group_zeros(header, v) * x[r * blocks].group_sum;
        for (const int8_block *end = x + smaller(left, group_blocks); x < end; x++) {
            UNROLL for (int plane = 0; plane < planes; plane++, stream += PLANE_BYTES) {
                /* Reading the activations again beats keeping them for the second plane, which spills. */
                if (plane) __asm__ volatile("" : : : "memory");
                prefetch_ahead(stream, PLANE_BYTES);
                add_plane(group, stream, x, blocks, plane ? 16 : 1, rows);
            }
        }
        UNROLL for (int v = 0; v < VECTORS; v++) UNROLL for (int r = 0; r < rows; r++)
            sums[r][v] = fused(group[r][v], group_scales(header, v), sums[r][v]);
    }
    store_panel(job, row, output, sums, rows);
}

/* The code of input `k`, of the WORD_CODES in a step. */
INLINE vf exact_codes(const uint8_t *block, int step, int vector, int k, const int planes) {
    int shift = k % 4 * 8 + k / 4 * 4;
    vu codes = plane_words(block, step, vector) >> shift & 15;
    if (planes == 2) codes |= (plane_words(block + PLANE_BYTES, step, vector) >> shift & 15) << 4;
    return to_float((vi)codes);
}

INLINE void exact_tile(const linear_job *job, const uint8_t *stream, int64_t row, int64_t output, const int rows,
                       const int planes) {
    const int64_t inputs = job->weight->inputs, group_size = job->weight->group_size;
    const float *x = job->x + row * inputs;
    vf sums[QUANT_TILE_ROWS][VECTORS], group[QUANT_TILE_ROWS][VECTORS];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = (vf){0};

    for (int64_t left = inputs; left > 0; left -= group_size) {
        const uint8_t *header = stream;
        stream += HEADER_BYTES;
        vf zeros[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) {
            zeros[v] = group_zeros(header, v);
            UNROLL for (int r = 0; r < rows; r++) group[r][v] = (vf){0};
        }
        for (const float *end = x + smaller(left, group_size); x < end; stream += planes * PLANE_BYTES) {
            prefetch_ahead(stream, planes * PLANE_BYTES);
            NO_UNROLL for (int step = 0; step < STEPS; step++, x += WORD_CODES) {
                UNROLL for (int k = 0; k < WORD_CODES; k++) UNROLL for (int v = 0; v < VECTORS; v++) {
                    vf w = exact_codes(stream, step, v, k, planes) - zeros[v];
                    UNROLL for (int r = 0; r < rows; r++) group[r][v] = fused(w, splat(x[r * inputs + k]), group[r][v]);
                }
            }
        }
        UNROLL for (int v = 0; v < VECTORS; v++) UNROLL for (int r = 0; r < rows; r++)
            sums[r][v] = fused(group[r][v], group_scales(header, v), sums[r][v]);
    }
    store_panel(job, row, output, sums, rows);
}

INLINE void quant_tile(const linear_job *job, const uint8_t *stream, int64_t row, int64_t output, const int rows,
                       const bool exact) {
    if (job->weight->bits == 4)
        exact ? exact_tile(job, stream, row, output, rows, 1) : int8_tile(job, stream, row, output, rows, 1);
    else
        exact ? exact_tile(job, stream, row, output, rows, 2) : int8_tile(job, stream, row, output, rows, 2);
}

INLINE void quant_linear(const linear_job *job, int64_t index, const bool exact) {
    int64_t row = index / job->panels * job->band_rows, end = smaller(row + job->band_rows, job->rows);
    int64_t panel = index % job->panels;
    const uint8_t *stream = (const uint8_t *)job->weight->data + panel * panel_bytes(job->weight, QUANT_PANEL);
    for (int64_t rows; row < end; row += rows) {
        rows = tile_height(end - row, QUANT_TILE_ROWS);
        WITH_HEIGHT(rows, QUANT_TILE_ROWS, quant_tile(job, stream, row, panel * QUANT_PANEL, ROWS, exact))
    }
}

static void exact_linear(const void *job, int64_t index, int worker) { quant_linear(job, index, true); }
static void int8_linear(const void *job, int64_t index, int worker) { quant_linear(job, index, false); }
