/* x @ W.T for a row-major float weight, read where it lies. */

INLINE void float_step(vf sums[][FLOAT_PANEL], const float *x, int64_t inputs, const uint8_t *const *weights,
                       int64_t input, int64_t count, const int rows, const int dtype) {
    vf xs[FLOAT_TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) xs[r] = load_some(x + r * inputs + input, count);
    UNROLL for (int o = 0; o < FLOAT_PANEL; o++) {
        vf w = load_some_as(dtype, weights[o] + input * dtype_bytes(dtype), count);
        UNROLL for (int r = 0; r < rows; r++) sums[r][o] = fused(w, xs[r], sums[r][o]);
    }
}

INLINE void float_tile(const linear_job *job, int64_t row, int64_t output, const int rows, const int dtype) {
    const nb_weight *weight = job->weight;
    const int64_t inputs = weight->inputs, size = dtype_bytes(dtype);
    const int64_t outputs = smaller(FLOAT_PANEL, weight->outputs - output);
    const float *x = job->x + row * inputs;
    const uint8_t *weights[FLOAT_PANEL];
    vf sums[FLOAT_TILE_ROWS][FLOAT_PANEL];
    UNROLL for (int o = 0; o < FLOAT_PANEL; o++) {
        /* A short panel repeats its last output. */
        weights[o] = (const uint8_t *)weight->data + (output + smaller(o, outputs - 1)) * inputs * size;
        UNROLL for (int r = 0; r < rows; r++) sums[r][o] = (vf){0};
    }

    int64_t input = 0;
    for (; input + LANES <= inputs; input += LANES) {
        /* Rows are too short for the hardware to learn, so fetch the next panel in the order of its addresses. */
        UNROLL for (int line = 0; line < FLOAT_PANEL * LANES * size; line += CACHE_LINE)
            prefetch(weights[0], FLOAT_PANEL * size * (inputs + input) + line);
        float_step(sums, x, inputs, weights, input, LANES, rows, dtype);
    }
    if (input < inputs) float_step(sums, x, inputs, weights, input, inputs - input, rows, dtype);

    UNROLL for (int o = 0; o < FLOAT_PANEL; o++) {
        if (o >= outputs) break;
        float bias = weight->bias ? weight->bias[output + o] : 0;
        UNROLL for (int r = 0; r < rows; r++) job->y[(row + r) * weight->outputs + output + o] = lane_sum(sums[r][o]) + bias;
    }
}

static void float_linear(const void *untyped, int64_t index, int worker) {
    const linear_job *job = untyped;
    int64_t row = index / job->panels * job->band_rows, end = smaller(row + job->band_rows, job->rows);
    int64_t output = index % job->panels * FLOAT_PANEL;
    for (int64_t rows; row < end; row += rows) {
        rows = tile_height(end - row, FLOAT_TILE_ROWS);
        if (job->weight->dtype == NB_FLOAT16) {
            WITH_HEIGHT(rows, FLOAT_TILE_ROWS, float_tile(job, row, output, ROWS, NB_FLOAT16))
        } else if (job->weight->dtype == NB_BFLOAT16) {
            WITH_HEIGHT(rows, FLOAT_TILE_ROWS, float_tile(job, row, output, ROWS, NB_BFLOAT16))
        } else {
            WITH_HEIGHT(rows, FLOAT_TILE_ROWS, float_tile(job, row, output, ROWS, NB_FLOAT32))
        }
    }
}
