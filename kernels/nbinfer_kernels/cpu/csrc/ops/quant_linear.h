/* x @ W.T straight from the packed panels that common.h describes, with x in int8 or in float32. */

enum {
    QUANT_PANEL = VECTORS * LANES,
    EXACT_TILE_ROWS = 4,
    HEADER_BYTES = 4 * QUANT_PANEL,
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

/* NaN or infinity gives NaN, which through the block's scale reaches every output. */
INLINE float block_peak(const float *x) {
    vf largest = {0}, zero_if_finite = {0};
    UNROLL for (int i = 0; i < BLOCK; i += LANES) {
        largest = maximum(largest, magnitude(load(x + i)));
        zero_if_finite = fused(load(x + i), (vf){0}, zero_if_finite);
    }
    return lane_max(largest) + lane_sum(zero_if_finite);
}

INLINE void sum_codes(int8_block *block, bool in_halves) {
    vi sums[2] = {{0}, {0}};
    UNROLL for (int i = 0; i < BLOCK; i += LANES) sums[2 * i / BLOCK] += (vi)(load_u8(block->codes + i) << 24) >> 24;
    block->code_sums[0] = lane_sum(to_float(in_halves ? sums[0] : sums[0] + sums[1]));
    if (in_halves) block->code_sums[1] = lane_sum(to_float(sums[1]));
}

static void round_row(const void *untyped, int64_t row, int worker) {
    const linear_job *job = untyped;
    const int64_t blocks = job->weight->inputs / BLOCK, group_blocks = job->weight->group_size / BLOCK;
    const float *x = job->x + row * blocks * BLOCK;
    int8_block *rounded = job->rounded_x + row * blocks;
    if (job->weight->kind == NB_BLOCKS) {
        for (int64_t b = 0; b < blocks; b++) {
            round_block(x + b * BLOCK, block_peak(x + b * BLOCK), rounded + b);
            sum_codes(rounded + b, job->weight->group_size < BLOCK);
        }
        return;
    }
    for (int64_t first = 0; first < blocks; first += group_blocks) {
        vf sum = {0};
        for (int64_t b = first; b < smaller(first + group_blocks, blocks); b++)
            sum += round_block(x + b * BLOCK, block_peak(x + b * BLOCK), rounded + b);
        rounded[first].group_sum = lane_sum(sum);
    }
}

/* The panels of one task, which lie far apart and advance together. */
typedef struct {
    const uint8_t *first;
    int64_t count, apart;
    int64_t output, outputs_apart;
    int64_t ahead, pace; /* the offset to prefetch next, and its gain for each line that is read */
} panel_streams;

INLINE void prefetch_paced(const uint8_t *stream, int64_t pace, const int bytes) {
    /* Asking for one line many times over can halve a core's speed. For a few lines, a loop costs more than that. */
    if (bytes > 4 * CACHE_LINE)
        for (int64_t line = 0; line < bytes / CACHE_LINE * pace; line += CACHE_LINE) prefetch(stream, line);
    else
        UNROLL for (int line = 0; line < bytes / CACHE_LINE; line++) prefetch(stream, line * pace);
}

/* A group adds scale * (codes . x - zero * sum(x)), so a zero need not be an integer. */
INLINE void int8_tile(const linear_job *job, panel_streams streams, int64_t row, const int rows) {
    const int64_t blocks = job->weight->inputs / BLOCK, group_blocks = job->weight->group_size / BLOCK;
    const int64_t planes = job->weight->bits / 4, apart = streams.apart, pace = streams.pace;
    const int64_t count = rows <= STREAMED_ROWS ? streams.count : 1;
    const int8_block *x = job->rounded_x + row * blocks;
    const uint8_t *stream = streams.first, *ahead = beyond(stream, streams.ahead);
    tile_sums sums[MOST_STREAMS], group[MOST_STREAMS];
    for (int64_t s = 0; s < count; s++) {
        UNROLL for (int r = 0; r < rows; r++) {
            prefetch(output_row(job, row + r), (streams.output + s * streams.outputs_apart) * sizeof(float));
            UNROLL for (int v = 0; v < VECTORS; v++) sums[s][r][v] = (vf){0};
        }
    }
    for (int64_t left = blocks; left > 0; left -= group_blocks) {
        const uint8_t *header = stream;
        for (int64_t s = 0; s < count; s++) {
            prefetch_paced(beyond(ahead, s * apart), pace, HEADER_BYTES);
            UNROLL for (int v = 0; v < VECTORS; v++) {
                const vf zeros = -group_zeros(header + s * apart, v);
                UNROLL for (int r = 0; r < rows; r++) group[s][r][v] = zeros * x[r * blocks].group_sum;
            }
        }
        stream += HEADER_BYTES, ahead = beyond(ahead, HEADER_BYTES * pace / CACHE_LINE);
        for (int64_t to_go = smaller(left, group_blocks) * planes, plane = 0; to_go; to_go--) {
            for (int64_t s = 0; s < count; s++) {
                prefetch_paced(beyond(ahead, s * apart), pace, PLANE_BYTES);
                add_plane(group[s], stream + s * apart, 4 * QUANT_PANEL, x, blocks, plane, rows);
            }
            stream += PLANE_BYTES, ahead = beyond(ahead, PLANE_BYTES / CACHE_LINE * pace);
            plane ^= planes - 1;
            x += !plane;
        }
        for (int64_t s = 0; s < count; s++) {
            UNROLL for (int v = 0; v < VECTORS; v++) {
                const vf scales = group_scales(header + s * apart, v);
                UNROLL for (int r = 0; r < rows; r++) sums[s][r][v] = fused(group[s][r][v], scales, sums[s][r][v]);
            }
        }
    }
    for (int64_t s = 0; s < count; s++)
        store_panel(job, row, streams.output + s * streams.outputs_apart, sums[s], rows);
}

static void int8_linear(const void *untyped, int64_t index, int worker) {
    const linear_job *job = untyped;
    const int64_t panel = index % job->band_tasks, bytes = panel_bytes(job->weight, QUANT_PANEL);
    int64_t row = index / job->band_tasks * job->band_rows;
    const int64_t end = smaller(row + job->band_rows, job->rows), tiles = divide_up(end - row, INT8_TILE_ROWS);
    panel_streams streams = {
        .first = (const uint8_t *)job->weight->data + panel * bytes,
        .count = divide_up(job->panels - panel, job->band_tasks),
        .apart = job->band_tasks * bytes,
        .output = panel * QUANT_PANEL,
        .outputs_apart = job->band_tasks * QUANT_PANEL,
        /* Several tiles read the same panel, so each fetches its share of the next one. */
        .ahead = tiles > 1 ? bytes : job->band_tasks < job->panels ? PREFETCH_BYTES / 2 : PREFETCH_BYTES,
        .pace = divide_up(CACHE_LINE, tiles),
    };
    for (int64_t rows; row < end; row += rows, streams.ahead += bytes / tiles) {
        rows = tile_height(end - row, INT8_TILE_ROWS);
        WITH_HEIGHT(rows, INT8_TILE_ROWS, int8_tile(job, streams, row, ROWS))
    }
}

/* The code of input `k`, of the WORD_CODES in a step. */
INLINE vf exact_codes(const uint8_t *block, int step, int vector, int k, const int planes) {
    int shift = nibble_shift(k);
    vu codes = plane_words(block, step, vector) >> shift & 15;
    if (planes == 2) codes |= (plane_words(block + PLANE_BYTES, step, vector) >> shift & 15) << 4;
    return to_float((vi)codes);
}

INLINE void exact_tile(const linear_job *job, const uint8_t *stream, int64_t row, int64_t output, const int rows,
                       const int planes) {
    const int64_t inputs = job->weight->inputs, group_size = job->weight->group_size;
    const float *x = job->x + row * inputs;
    vf sums[EXACT_TILE_ROWS][VECTORS], group[EXACT_TILE_ROWS][VECTORS];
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

static void exact_linear(const void *untyped, int64_t index, int worker) {
    const linear_job *job = untyped;
    int64_t row = index / job->panels * job->band_rows, end = smaller(row + job->band_rows, job->rows);
    const int64_t panel = index % job->panels;
    const uint8_t *stream = (const uint8_t *)job->weight->data + panel * panel_bytes(job->weight, QUANT_PANEL);
    for (int64_t rows; row < end; row += rows) {
        rows = tile_height(end - row, EXACT_TILE_ROWS);
        if (job->weight->bits == 4) {
            WITH_HEIGHT(rows, EXACT_TILE_ROWS, exact_tile(job, stream, row, panel * QUANT_PANEL, ROWS, 1))
        } else {
            WITH_HEIGHT(rows, EXACT_TILE_ROWS, exact_tile(job, stream, row, panel * QUANT_PANEL, ROWS, 2))
        }
    }
}
