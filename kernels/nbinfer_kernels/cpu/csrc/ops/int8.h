/* Dot products of 4-bit codes with int8 activations, for linear layers and for attention. */

enum { VECTORS = QUANT_PANEL_VECTORS, STEPS = BLOCK / WORD_CODES };

/* `peak` is at least the largest magnitude. The lanes returned add up to the rounded values. */
INLINE vf round_block(const float *x, float peak, int8_block *block) {
    /* The inverse of a smaller peak could overflow. */
    const float inverse = peak > 0x1p-120f ? 127 / peak : 0, scale = peak * (1.0f / 127);
    vi codes[BLOCK / LANES];
    vu total = {0};
    UNROLL for (int v = 0; v < BLOCK / LANES; v++) {
        codes[v] = (vi)((vu)(load(x + v * LANES) * inverse + ROUNDER) - (vu)splat(ROUNDER));
        total += (vu)codes[v];
    }
    store_block(block->codes, codes);
    block->scales[0] = scale, block->scales[1] = 16 * scale;
    return to_float((vi)total) * scale;
}

typedef vf tile_sums[INT8_TILE_ROWS][VECTORS];

/* Add one plane's dot products with a block of each row to `sums`. The plane's steps are `pitch` bytes apart. */
INLINE void add_plane(tile_sums sums, const uint8_t *words, int64_t pitch, const int8_block *x, int64_t stride,
                      int64_t plane, const int rows) {
    dots products[INT8_TILE_ROWS][VECTORS];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < VECTORS; v++) products[r][v] = (dots){0};
    UNROLL for (int quad = 0; quad < 2 * STEPS; quad++) {
        vu codes[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++)
            codes[v] = (vu)load(words + quad / 2 * pitch + v * sizeof(vu)) >> (quad % 2 * 4) & 0x0f0f0f0f;
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < VECTORS; v++)
            products[r][v] = add_dots(products[r][v], codes[v], x[r * stride].codes, quad);
    }
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < VECTORS; v++)
        sums[r][v] = fused(to_float(dots_total(products[r][v])), splat(x[r * stride].scales[plane]), sums[r][v]);
    /* Hoisting the activations out of the loops around this one would only spill them. */
    __asm__ volatile("" : : : "memory");
}
