/* x @ W.T for FP8 and codebook weights. A few inputs of one panel at a time are widened into the L1 cache, and
 * multiplied there by all the rows of a band. */

static void widen_fp8(float *to, const nb_weight *weight, const uint8_t *panel, int64_t input, int64_t end) {
    while (input < end) {
        const int64_t size = weight->group_size, group = input / size;
        const uint8_t *header = panel + group * (4 + size) * WIDENED_PANEL;
        const uint8_t *values = header + (4 + input % size) * WIDENED_PANEL;
        vf scales[WIDENED_PANEL / LANES];
        UNROLL for (int v = 0; v < WIDENED_PANEL / LANES; v++) scales[v] = load(header + v * sizeof(vf)) * 256.0f;
        for (int64_t stop = smaller(end, (group + 1) * size); input < stop; input++) {
            prefetch(values, 2 * WIDENED_INPUTS * WIDENED_PANEL);
            UNROLL for (int v = 0; v < WIDENED_PANEL / LANES; v++, to += LANES, values += LANES)
                store(to, load_fp8(values) * scales[v]);
        }
    }
}

/* Stores are whole vectors, so each may run over into places that a later one fills. */
INLINE void look_up(float *to, int64_t width, const nb_weight *given, const uint8_t *panel, int64_t input, int64_t end,
                    const int dtype, const bool has_residuals, const bool fits_vector) {
    const nb_weight weight = *given;
    const int64_t length = weight.group_size, outputs = panel_outputs(&weight, LANES), size = dtype_bytes(dtype);
    const uint64_t code_mask = ((uint64_t)1 << weight.bits) - 1, main_mask = ((uint64_t)1 << weight.centroid_bits) - 1;
    for (uint64_t bit = input * (outputs / length) * weight.bits; input < end; input++, to += width) {
        const vf scale = splat(weight.input_scales[input]), offset = splat(weight.input_offsets[input]);
        prefetch(panel, bit / 8 + PREFETCH_BYTES);
        for (int64_t o = 0; o < outputs; o += length, bit += weight.bits) {
            uint64_t code;
            memcpy(&code, panel + bit / 8, sizeof code);
            code = code >> bit % 8 & code_mask;
            const int64_t main = (code & main_mask) * length, rest = (code >> weight.centroid_bits) * length;
            for (int64_t i = 0; i < (fits_vector ? 1 : length); i += LANES) {
                vf entry = load_as(dtype, (const uint8_t *)weight.centroids + (main + i) * size);
                if (has_residuals) entry += load_as(dtype, (const uint8_t *)weight.residuals + (rest + i) * size);
                store(to + o + i, fused(entry, scale, offset));
            }
        }
    }
}

INLINE void look_up_as(float *to, int64_t width, const nb_weight *weight, const uint8_t *panel, int64_t input,
                       int64_t end, const int dtype) {
    if (weight->group_size > LANES)
        look_up(to, width, weight, panel, input, end, dtype, weight->residuals, false);
    else if (weight->residuals)
        look_up(to, width, weight, panel, input, end, dtype, true, true);
    else
        look_up(to, width, weight, panel, input, end, dtype, false, true);
}

static void widen_inputs(float *to, int64_t width, const nb_weight *weight, const uint8_t *panel, int64_t input,
                         int64_t end) {
    if (weight->kind == NB_FP8)
        widen_fp8(to, weight, panel, input, end);
    else if (weight->dtype == NB_FLOAT16)
        look_up_as(to, width, weight, panel, input, end, NB_FLOAT16);
    else if (weight->dtype == NB_BFLOAT16)
        look_up_as(to, width, weight, panel, input, end, NB_BFLOAT16);
    else
        look_up_as(to, width, weight, panel, input, end, NB_FLOAT32);
}

static void widened_linear(const void *untyped, int64_t index, int worker) {
    const linear_job *job = untyped;
    const nb_weight *weight = job->weight;
    const int64_t row = index / job->panels * job->band_rows, rows = smaller(job->band_rows, job->rows - row);
    const int64_t outputs = panel_outputs(weight, LANES), width = widened_width(outputs), inputs = weight->inputs;
    const uint8_t *panel = (const uint8_t *)weight->data + index % job->panels * panel_bytes(weight, outputs);
    float *wide = (float *)(job->scratch + worker * job->scratch_bytes), *sums = wide + (WIDENED_INPUTS + 1) * width;
    /* Lanes that reach no result should not hold leftovers either: subnormals among them would be slow. */
    if (outputs < width) memset(wide, 0, WIDENED_INPUTS * width * sizeof(float));
    memset(sums, 0, rows * width * sizeof(float));
    for (int64_t input = 0; input < inputs; input += WIDENED_INPUTS) {
        const int64_t depth = smaller(WIDENED_INPUTS, inputs - input);
        widen_inputs(wide, width, weight, panel, input, input + depth);
        multiply((product){sums, job->x + row * inputs + input, wide, width, inputs, width, depth}, rows, outputs, true);
    }
    const int64_t first = index % job->panels * outputs, count = smaller(outputs, weight->outputs - first);
    for (int64_t o = 0; o < count; o += LANES) {
        vf bias = weight->bias ? load_some(weight->bias + first + o, count - o) : (vf){0};
        for (int64_t r = 0; r < rows; r++)
            store_some(output_row(job, row + r) + first + o, load(sums + r * width + o) + bias, count - o);
    }
}
