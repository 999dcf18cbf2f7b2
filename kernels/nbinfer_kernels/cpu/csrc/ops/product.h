/* Small matrix products, of operands that lie in the L1 cache. Each sum runs in the order of its terms. */

enum { PRODUCT_ROWS = 6, WIDE_PRODUCT_ROWS = 3, FP8_TYPE = -1 };

/* Memory to prefetch a little at a time between the sums. In one burst, it would stall them until most had come. */
typedef struct {
    const uint8_t *start;
    int64_t done, pace; /* in bytes */
} prefetcher;

typedef struct {
    float *c;
    const float *a;
    const void *b;
    int64_t c_stride, a_stride, b_stride, depth;
    prefetcher *prefetcher; /* may be NULL */
    int b_type;             /* an nb_dtype, or FP8_TYPE for what load_fp8 reads */
} product;

INLINE void product_tile(product p, int64_t column, const int rows, const int vectors, const bool adding) {
    vf sums[PRODUCT_ROWS][4];
    float *c = p.c + column;
    const int64_t size = p.b_type == FP8_TYPE ? 1 : dtype_bytes(p.b_type);
    const uint8_t *b = (const uint8_t *)p.b + column * size;
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++)
        sums[r][v] = adding ? load(c + r * p.c_stride + v * LANES) : (vf){0};
    const void *ahead = p.prefetcher ? beyond(p.prefetcher->start, p.prefetcher->done) : NULL;
    const int64_t pace = p.prefetcher ? p.prefetcher->pace : 0;
    if (p.prefetcher) p.prefetcher->done += p.depth * pace;
    for (int64_t k = 0; k < p.depth; k++, b += p.b_stride * size) {
        if (p.prefetcher) prefetch(ahead, k * pace);
        vf w[4];
        UNROLL for (int v = 0; v < vectors; v++)
            w[v] = p.b_type == FP8_TYPE ? load_fp8(b + v * LANES) : load_as(p.b_type, b + v * LANES * size);
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++)
            sums[r][v] = fused(splat(p.a[r * p.a_stride + k]), w[v], sums[r][v]);
    }
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++)
        store(c + r * p.c_stride + v * LANES, sums[r][v]);
}

INLINE void product_rows(product p, int64_t columns, const int rows, const bool adding) {
    int64_t column = 0;
    if (rows <= WIDE_PRODUCT_ROWS)
        for (; column + 4 * LANES <= columns; column += 4 * LANES) product_tile(p, column, rows, 4, adding);
    for (; column < columns; column += 2 * LANES) product_tile(p, column, rows, 2, adding);
}

/* c = a @ b, or c += a @ b. The rows of b and c are padded to a multiple of two vectors. */
INLINE void multiply(product p, int64_t rows, int64_t columns, const bool adding) {
    for (int64_t height; rows; rows -= height, p.a += height * p.a_stride, p.c += height * p.c_stride) {
        height = tile_height(rows, PRODUCT_ROWS);
        WITH_HEIGHT(height, PRODUCT_ROWS, product_rows(p, columns, ROWS, adding))
    }
}
