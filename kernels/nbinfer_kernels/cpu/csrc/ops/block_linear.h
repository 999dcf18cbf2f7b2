/* x @ W.T for block weights, in the panels that common.h describes, with x in int8.
 *
 * A lone row unpacks each block in registers. More rows share the work: a few blocks at a time are unpacked into the
 * L1 cache, a byte for each code. Integer sums are exact, so both ways give the same bits. */

enum { QUADS = BLOCK / 4, UNPACKED_BLOCKS = 8, LOOKED_UP = 16 /* added to the bits of what a table gives */ };

typedef struct {
    vf scales[VECTORS], offsets[VECTORS];
} group_terms;

typedef struct {
    vu codes[QUADS][VECTORS];
    group_terms groups[2];
} unpacked_block;

/* A place in a panel. */
typedef struct {
    const uint8_t *header, *block;
    int64_t left; /* blocks in this span */
} block_cursor;

INLINE void next_block_of(block_cursor *at, const block_layout *layout) {
    at->block += layout->block_bytes;
    if (--at->left) return;
    *at = (block_cursor){at->block, at->block + layout->header_bytes, layout->span_blocks};
}

INLINE block_cursor first_block_of(const nb_weight *weight, const block_layout *layout, int64_t panel) {
    const uint8_t *start = (const uint8_t *)weight->data + panel * panel_bytes(weight, QUANT_PANEL);
    return (block_cursor){start, start + layout->header_bytes, layout->span_blocks};
}

/* A quad's fields of `width` bits, each moved to bit `place` of its byte. */
INLINE vu plane_quad(const uint8_t *plane, int quad, int vector, int width, int place) {
    const vu word = plane_words(plane, quad * width / 8, vector);
    const int shift = quad * width % 8 - place;
    return width == 8 ? word : (shift < 0 ? word << -shift : word >> shift) & (((1u << width) - 1) * 0x01010101 << place);
}

INLINE vu quad_codes(const uint8_t *planes, int quad, int vector, int bits) {
    const int low = bits == 8 ? 8 : bits >= 4 ? 4 : 2;
    const vu codes = plane_quad(planes, quad, vector, low, 0);
    return bits == low ? codes : codes | plane_quad(planes + 4 * low * QUANT_PANEL, quad, vector, bits - low, low);
}

INLINE vu quad_values(const nb_blocks *blocks, const uint8_t *planes, int quad, int vector, const int kind) {
    if (kind < LOOKED_UP) return quad_codes(planes, quad, vector, kind);
    return look_up_bytes(blocks->rounded_levels, quad_codes(planes, quad, vector, 4));
}

INLINE vf small_factor(const uint8_t *from, int vector, int64_t bytes) {
    if (bytes == 1) return to_float((vi)load_u8(from + vector * LANES)) - 128;
    return bytes ? load_f16(from + 2 * vector * LANES) : splat(1);
}

/* A weight is value * scale + offset, where a value is `unit` times a code or a level, less `zero`. */
INLINE group_terms read_terms(const nb_blocks *blocks, const uint8_t *header, const uint8_t *block, int group,
                              float unit, float zero) {
    const int64_t bytes = blocks->scale_bytes;
    const uint8_t *scales = block + group * (1 + blocks->has_mins) * bytes * QUANT_PANEL;
    group_terms terms;
    UNROLL for (int v = 0; v < VECTORS; v++) {
        terms.scales[v] = small_factor(scales, v, bytes) * (load(header + v * sizeof(vf)) * unit);
        terms.offsets[v] = terms.scales[v] * -zero;
        if (!blocks->has_mins) continue;
        const vf min = small_factor(scales + bytes * QUANT_PANEL, v, bytes);
        terms.offsets[v] -= min * load(header + (VECTORS + v) * sizeof(vf));
    }
    return terms;
}

/* Add the products of one group, which starts at the quad `first`, to `sums`. Its `values` have `bits` bits. Only the
 * fields of `width` bits at `place` count, and the offset comes with the lowest. */
INLINE void add_fields(vf sums[][VECTORS], const vu values[][VECTORS], const group_terms *terms, const int8_block *x,
                       int64_t stride, const int first, const int quads, const int bits, const int width,
                       const int place, const int rows) {
    const int run = dots_held(width) < quads ? dots_held(width) : quads;
    vi totals[INT8_TILE_ROWS][VECTORS];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < VECTORS; v++) totals[r][v] = (vi){0};
    UNROLL for (int start = first; start < first + quads; start += run) {
        dots products[INT8_TILE_ROWS][VECTORS];
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < VECTORS; v++) products[r][v] = (dots){0};
        UNROLL for (int quad = start; quad < start + run; quad++) {
            vu codes[VECTORS];
            UNROLL for (int v = 0; v < VECTORS; v++)
                codes[v] = width == bits ? values[quad][v] : values[quad][v] >> place & 0x0f0f0f0f;
            UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < VECTORS; v++)
                products[r][v] = add_dots(products[r][v], codes[v], x[r * stride].codes, quad);
        }
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < VECTORS; v++)
            totals[r][v] += dots_total(products[r][v]);
    }
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < VECTORS; v++) {
        const int8_block *own = x + r * stride;
        const vf total = to_float(totals[r][v]), scale = terms->scales[v];
        const vf sum = place ? total * (scale * 16) : fused(total, scale, terms->offsets[v] * own->code_sums[first > 0]);
        sums[r][v] = fused(sum, splat(own->scale), sums[r][v]);
    }
    if (rows > 1) __asm__ volatile("" : : : "memory"); /* as in add_plane */
}

INLINE void add_group(vf sums[][VECTORS], const vu values[][VECTORS], const group_terms *terms, const int8_block *x,
                      int64_t stride, const int first, const int quads, const int bits, const int rows) {
    add_fields(sums, values, terms, x, stride, first, quads, bits, bits > DOT_BITS ? 4 : bits, 0, rows);
    if (bits > DOT_BITS) add_fields(sums, values, terms, x, stride, first, quads, bits, 4, 4, rows);
}

INLINE void block_row(const linear_job *job, int64_t panel, const int kind, const int groups) {
    const nb_weight *weight = job->weight;
    const nb_blocks blocks = weight->blocks;
    const block_layout layout = layout_of_blocks(weight, QUANT_PANEL);
    const int64_t count = divide_up(job->panels - panel, job->band_tasks);
    const int64_t apart = job->band_tasks * panel_bytes(weight, QUANT_PANEL);
    const int64_t ahead = count > 1 ? PREFETCH_BYTES / 2 : PREFETCH_BYTES;
    vf sums[MOST_STREAMS][1][VECTORS] = {0};
    block_cursor at = first_block_of(weight, &layout, panel);
    for (int64_t b = 0; b < weight->inputs / BLOCK; b++, next_block_of(&at, &layout)) {
        for (int64_t s = 0; s < count; s++) {
            const uint8_t *block = at.block + s * apart;
            for (int64_t line = 0; line < layout.block_bytes + (at.left == 1) * layout.header_bytes; line += CACHE_LINE)
                prefetch(block, ahead + line);
            vu values[QUADS][VECTORS];
            UNROLL for (int group = 0; group < groups; group++) {
                const int quads = QUADS / groups, first = group * quads;
                UNROLL for (int quad = first; quad < first + quads; quad++) UNROLL for (int v = 0; v < VECTORS; v++)
                    values[quad][v] = quad_values(&blocks, block + layout.planes_at, quad, v, kind);
                const group_terms terms =
                    read_terms(&blocks, at.header + s * apart, block, group, blocks.rounded_unit, blocks.rounded_zero);
                add_group(sums[s], values, &terms, job->rounded_x + b, 0, first, quads, kind % LOOKED_UP, 1);
            }
        }
    }
    for (int64_t s = 0; s < count; s++) store_panel(job, 0, (panel + s * job->band_tasks) * QUANT_PANEL, sums[s], 1);
}

INLINE void unpack_blocks(unpacked_block *to, int64_t count, const nb_weight *weight, block_cursor *at, const int kind) {
    const nb_blocks blocks = weight->blocks;
    const block_layout layout = layout_of_blocks(weight, QUANT_PANEL);
    for (; count; count--, to++, next_block_of(at, &layout)) {
        UNROLL for (int quad = 0; quad < QUADS; quad++) UNROLL for (int v = 0; v < VECTORS; v++)
            to->codes[quad][v] = quad_values(&blocks, at->block + layout.planes_at, quad, v, kind);
        for (int group = 0; group < layout.groups; group++)
            to->groups[group] =
                read_terms(&blocks, at->header, at->block, group, blocks.rounded_unit, blocks.rounded_zero);
    }
}

INLINE void block_tile(vf kept[][VECTORS], const unpacked_block *blocks, int64_t count, const int8_block *x,
                       int64_t stride, prefetcher *given, const int bits, const int groups, const int rows) {
    prefetcher next = *given;
    vf sums[INT8_TILE_ROWS][VECTORS];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = kept[r][v];
    for (; count; count--, blocks++, x++) {
        for (int64_t end = next.done + next.pace; next.done < end; next.done += CACHE_LINE)
            prefetch(next.start, next.done);
        UNROLL for (int group = 0; group < groups; group++) {
            const int quads = QUADS / groups;
            add_group(sums, blocks->codes, blocks->groups + group, x, stride, group * quads, quads, bits, rows);
        }
    }
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < VECTORS; v++) kept[r][v] = sums[r][v];
    *given = next;
}

/* Runs `call` with KIND a constant: the bits of a code, or LOOKED_UP plus those of a level. */
#define KIND_CASE(value, call)                                                                                         \
    case value: {                                                                                                      \
        enum { KIND = value };                                                                                         \
        call;                                                                                                          \
    } break;
#define WITH_KIND(weight, call)                                                                                        \
    switch (weight->blocks.level_bits ? LOOKED_UP + (weight->blocks.level_bits > 5 ? 8 : 5) : weight->bits) {         \
        KIND_CASE(2, call) KIND_CASE(3, call) KIND_CASE(4, call) KIND_CASE(5, call) KIND_CASE(6, call)                 \
        KIND_CASE(8, call) KIND_CASE(LOOKED_UP + 5, call) KIND_CASE(LOOKED_UP + 8, call)                               \
    }

INLINE void block_tiles(vf sums[][VECTORS], const unpacked_block *blocks, int64_t count, const int8_block *x,
                        const nb_weight *weight, int64_t rows, prefetcher *next, const int bits) {
    const int64_t stride = weight->inputs / BLOCK;
    for (int64_t height; rows; rows -= height, sums += height, x += height * stride) {
        height = tile_height(rows, INT8_TILE_ROWS);
        if (weight->group_size == BLOCK) {
            WITH_HEIGHT(height, INT8_TILE_ROWS, block_tile(sums, blocks, count, x, stride, next, bits, 1, ROWS))
        } else {
            WITH_HEIGHT(height, INT8_TILE_ROWS, block_tile(sums, blocks, count, x, stride, next, bits, 2, ROWS))
        }
    }
}

static void block_band(const linear_job *job, int64_t row, int64_t rows, int64_t panel) {
    const nb_weight *weight = job->weight;
    const block_layout layout = layout_of_blocks(weight, QUANT_PANEL);
    const int64_t blocks = weight->inputs / BLOCK, tiles = divide_up(rows, INT8_TILE_ROWS);
    const int64_t bits = weight->blocks.level_bits ? weight->blocks.level_bits : weight->bits;
    const int64_t pace = round_up(divide_up(layout.block_bytes + layout.header_bytes / 2, tiles), CACHE_LINE);
    unpacked_block unpacked[UNPACKED_BLOCKS];
    vf sums[MOST_BLOCK_ROWS][VECTORS];
    memset(sums, 0, rows * sizeof *sums);
    block_cursor at = first_block_of(weight, &layout, panel);
    for (int64_t first = 0, count; first < blocks; first += count) {
        count = smaller(UNPACKED_BLOCKS, blocks - first);
        WITH_KIND(weight, unpack_blocks(unpacked, count, weight, &at, KIND))
        prefetcher next = {at.block, 0, pace};
        const int8_block *x = job->rounded_x + row * blocks + first;
        /* Where the widths make the same code, it is compiled once. */
        if (bits <= 4 && dots_held(4) > dots_held(6))
            block_tiles(sums, unpacked, count, x, weight, rows, &next, 4);
        else if (bits <= 6 && DOT_BITS < 8)
            block_tiles(sums, unpacked, count, x, weight, rows, &next, 6);
        else
            block_tiles(sums, unpacked, count, x, weight, rows, &next, 8);
    }
    store_panel(job, row, panel * QUANT_PANEL, sums, rows);
}

static void block_linear(const void *untyped, int64_t index, int worker) {
    const linear_job *job = untyped;
    const nb_weight *weight = job->weight;
    const int64_t panel = index % job->band_tasks, row = index / job->band_tasks * job->band_rows;
    if (job->rows > 1) {
        block_band(job, row, smaller(job->band_rows, job->rows - row), panel);
    } else if (weight->group_size == BLOCK) {
        WITH_KIND(weight, block_row(job, panel, KIND, 1))
    } else {
        WITH_KIND(weight, block_row(job, panel, KIND, 2))
    }
}

/* A block's weights in float32, with a row of `width` for each input. Levels are not rounded here. */
OUT_OF_LINE void dequantize_block(float *to, int64_t width, const nb_weight *weight, block_cursor at) {
    const nb_blocks *blocks = &weight->blocks;
    const uint8_t *planes = at.block + layout_of_blocks(weight, QUANT_PANEL).planes_at;
    for (int group = 0, quad = 0; quad < QUADS; group++) {
        const group_terms terms = read_terms(blocks, at.header, at.block, group, 1, 0);
        for (; 4 * quad < (group + 1) * weight->group_size; quad++) {
            for (int v = 0; v < VECTORS; v++) {
                const vu codes = quad_codes(planes, quad, v, weight->bits);
                for (int k = 0; k < 4; k++) {
                    const vi own = (vi)(codes >> 8 * k & 255);
                    vf values = to_float(own) - blocks->zero;
                    for (int lane = 0; blocks->level_bits && lane < LANES; lane++)
                        values[lane] = blocks->levels[own[lane]];
                    store(to + (4 * quad + k) * width + v * LANES, values * terms.scales[v] + terms.offsets[v]);
                }
            }
        }
    }
}

static void embed_row(const void *untyped, int64_t row, int worker) {
    const embedding_job *job = untyped;
    const nb_weight *weight = job->weight;
    const block_layout layout = layout_of_blocks(weight, QUANT_PANEL);
    block_cursor at = first_block_of(weight, &layout, job->ids[row] / QUANT_PANEL);
    float wide[BLOCK][QUANT_PANEL], *y = job->y + row * weight->inputs;
    for (int64_t first = 0; first < weight->inputs; first += BLOCK, next_block_of(&at, &layout)) {
        dequantize_block(wide[0], QUANT_PANEL, weight, at);
        for (int i = 0; i < BLOCK; i++) y[first + i] = wide[i][job->ids[row] % QUANT_PANEL];
    }
}
