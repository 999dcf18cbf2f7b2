/* x @ W.T for a row-major float weight, read where it lies. */

/* What the sums lack when `inputs` is no multiple of LANES. */
OUT_OF_LINE float float_tail(const nb_weight *weight, const float *x, const uint8_t *values) {
    int64_t count = weight->inputs % LANES, first = weight->inputs - count;
    vf w = load_tail(weight->dtype, values + first * dtype_bytes(weight->dtype), count);
    return lane_sum(w * load_tail(NB_FLOAT32, x + first, count));
}

INLINE void float_tile(const linear_job *job, int64_t row, int64_t output, float totals[][FLOAT_PANEL], const int rows,
                       const int dtype) {
    const nb_weight *weight = job->weight;
    const int64_t inputs = weight->inputs, size = dtype_bytes(dtype);
    const float *x = job->x + row * inputs;
    const uint8_t *values[FLOAT_PANEL];
    vf sums[FLOAT_TILE_ROWS][FLOAT_PANEL];
    UNROLL for (int o = 0; o < FLOAT_PANEL; o++) {
        /* A short panel repeats its last output. */
        values[o] = (const uint8_t *)weight->data + smaller(output + o, weight->outputs - 1) * inputs * size;
        UNROLL for (int r = 0; r < rows; r++) sums[r][o] = (vf){0};
    }
    for (int64_t input = 0; input + LANES <= inputs; input += LANES) {
        /* Rows are too short for the hardware to learn, so fetch the next panel in the order of its addresses. */
        UNROLL for (int line = 0; line < FLOAT_PANEL * LANES * size; line += CACHE_LINE)
            prefetch(values[0], FLOAT_PANEL * size * (inputs + input) + line);
        UNROLL for (int o = 0; o < FLOAT_PANEL; o++) {
            vf w = load_as(dtype, values[o] + input * size);
            UNROLL for (int r = 0; r < rows; r++) sums[r][o] = fused(w, load(x + r * inputs + input), sums[r][o]);
        }
    }
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int o = 0; o < FLOAT_PANEL; o++)
        totals[r][o] = lane_sum(sums[r][o]);
}

INLINE void finish_float_row(const linear_job *job, int64_t row, int64_t output, const float *totals) {
    const nb_weight *weight = job->weight;
    const int64_t inputs = weight->inputs, end = smaller(output + FLOAT_PANEL, weight->outputs);
    for (int64_t o = output; o < end; o++) {
        float total = totals[o - output];
        if (inputs % LANES) {
            const uint8_t *values = (const uint8_t *)weight->data + o * inputs * dtype_bytes(weight->dtype);
            total += float_tail(weight, job->x + row * inputs, values);
        }
        job->y[row * weight->outputs + o] = weight->bias ? total + weight->bias[o] : total;
    }
}

static void float_linear(const void *untyped, int64_t index, int worker) {
    const linear_job *job = untyped;
    int64_t row = index / job->panels * job->band_rows, end = smaller(row + job->band_rows, job->rows);
    int64_t output = index % job->panels * FLOAT_PANEL;
    float totals[FLOAT_TILE_ROWS][FLOAT_PANEL];
    for (int64_t rows; row < end; row += rows) {
        rows = tile_height(end - row, FLOAT_TILE_ROWS);
        if (job->weight->dtype == NB_FLOAT16) {
            WITH_HEIGHT(rows, FLOAT_TILE_ROWS, float_tile(job, row, output, totals, ROWS, NB_FLOAT16))
        } else if (job->weight->dtype == NB_BFLOAT16) {
            WITH_HEIGHT(rows, FLOAT_TILE_ROWS, float_tile(job, row, output, totals, ROWS, NB_BFLOAT16))
        } else {
            WITH_HEIGHT(rows, FLOAT_TILE_ROWS, float_tile(job, row, output, totals, ROWS, NB_FLOAT32))
        }
        for (int64_t r = 0; r < rows; r++) finish_float_row(job, row + r, output, totals[r]);
    }
}
