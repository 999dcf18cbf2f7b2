/* The layers that carry a state from token to token. Each token goes through the same operations wherever its segment
 * starts, so the cut into steps cannot change a result. */

/* Bring `count` floats of the state, from `offset` on, to the target slot, where they are then updated in place. */
static float *continue_state(const nb_recurrence *step, const nb_segment *segment, int64_t offset, int64_t count) {
    float *state = step->states + segment->target * step->slot_stride + offset;
    if (segment->source < 0)
        memset(state, 0, count * sizeof(float));
    else if (segment->source != segment->target)
        memcpy(state, step->states + segment->source * step->slot_stride + offset, count * sizeof(float));
    return state;
}

/* A task's part of the state is its columns of the latest taps - 1 rows, in one piece. */
static void causal_conv(const void *untyped, int64_t index, int worker) {
    const conv_job *job = untyped;
    const nb_conv conv = *job->conv;
    const int64_t parts = divide_up(conv.width, CONV_COLUMNS), first = index % parts * CONV_COLUMNS;
    const nb_segment *segment = job->step->segments + index / parts;
    if (!segment->rows) return;
    const int64_t columns = smaller(CONV_COLUMNS, conv.width - first), kept = conv.taps - 1, stride = job->x_stride;
    const size_t row_bytes = columns * sizeof(float);
    float *state = continue_state(job->step, segment, first * kept, columns * kept);
    const float *x = job->x + segment->row * stride + first;
    for (int64_t token = 0; token < segment->rows; token++) {
        float *y = job->y + (segment->row + token) * conv.width + first;
        const int64_t from_state = larger(0, kept - token), oldest = (token + from_state - kept) * stride;
        for (int64_t i = 0, left = columns; left > 0; i += LANES, left -= LANES) {
            const float *weight = conv.weight + first + i;
            vf sum = conv.bias ? load_some(conv.bias + first + i, left) : (vf){0};
            for (int64_t tap = 0; tap < from_state; tap++, weight += conv.width)
                sum = fused(load_some(state + (token + tap) * columns + i, left), load_some(weight, left), sum);
            for (int64_t tap = from_state, at = oldest + i; tap <= kept; tap++, at += stride, weight += conv.width)
                sum = fused(load_some(x + at, left), load_some(weight, left), sum);
            prefetch(x + i, (token + 2) * stride * sizeof(float));
            store_some(y + i, sum, left);
        }
        for (int64_t i = 0, left = columns; conv.silu && left > 0; i += LANES, left -= LANES) {
            vf sum = load_some(y + i, left);
            store_some(y + i, times_sigmoid(sum, sum), left);
        }
    }
    for (int64_t n = 0, row = segment->rows - kept; n < kept; n++, row++)
        memcpy(state + n * columns, row < 0 ? state + (kept + row) * columns : x + row * stride, row_bytes);
}

/* The columns of a head's state do not depend on each other. It is stored as strips of [key_size, STRIP], the last
 * perhaps narrower, and a strip stays in the L1 cache while DELTA_TOKENS pass through it. */
enum { STRIP_VECTORS = LANES > 8 ? 2 : 4, STRIP = STRIP_VECTORS * LANES };

typedef struct {
    int64_t count, key_size;
    float *queries, *keys; /* each [count, key_size] */
    const float *values;
    float *outputs;
    int64_t value_stride, output_stride;
    float decays[DELTA_TOKENS], betas[DELTA_TOKENS];
} delta_tokens;

static void scale_to_length(float *out, const float *x, int64_t size, float length) {
    const float scale = length / sqrtf(sum_of_squares(x, size) + 1e-6f);
    for (int64_t i = 0; i < size; i += LANES) store_some(out + i, load_some(x + i, size - i) * scale, size - i);
}

INLINE void prefetch_floats(const float *base, int64_t first, int64_t count) {
    for (int64_t byte = 0; byte < 4 * count; byte += CACHE_LINE) prefetch(base, 4 * first + byte);
}

static void prepare_tokens(delta_tokens *tokens, const delta_job *job, int64_t row, int64_t head) {
    const nb_delta *delta = job->delta;
    const int64_t size = delta->key_size, key_width = delta->key_heads * size;
    const float *qkv = job->qkv + row * tokens->value_stride, rate = -expf(delta->a_log[head]);
    const float *query = qkv + head / (delta->value_heads / delta->key_heads) * size;
    const float *b = job->gates + row * job->gates_stride + tokens->output_stride + head;
    tokens->values = qkv + 2 * key_width + head * delta->value_size;
    tokens->outputs = job->y + row * tokens->output_stride + head * delta->value_size;
    for (int64_t t = 0; t < tokens->count; t++, query += tokens->value_stride, b += job->gates_stride) {
        /* Rows lie too far apart for the hardware to guess. */
        prefetch_floats(query, 2 * tokens->value_stride, size);
        prefetch_floats(query, 2 * tokens->value_stride + key_width, size);
        prefetch_floats(tokens->values, t * tokens->value_stride, delta->value_size);
        scale_to_length(tokens->queries + t * size, query, size, 1 / sqrtf((float)size));
        scale_to_length(tokens->keys + t * size, query + key_width, size, 1);
        const float a = b[delta->value_heads] + delta->dt_bias[head], softplus = a > 20 ? a : log1pf(expf(a));
        tokens->decays[t] = exp_negative(splat(rate * softplus))[0];
        tokens->betas[t] = 1 / (1 + expf(-*b));
    }
}

#define EACH_VECTOR UNROLL for (int v = 0; v < STRIP_VECTORS; v++)

/* One pass over the strip updates it for a token, and reads it with that token's query and with the next one's key. */
static void advance_strip(float *strip, const delta_tokens *tokens, int64_t column, int64_t columns) {
    const int64_t size = tokens->key_size;
    vf recalled[STRIP_VECTORS] = {0};
    for (int64_t i = 0; i < size; i++)
        EACH_VECTOR recalled[v] = fused(splat(tokens->keys[i]), load(strip + i * STRIP + v * LANES), recalled[v]);
    for (int64_t t = 0; t < tokens->count; t++) {
        const float *query = tokens->queries + t * size, *key = tokens->keys + t * size;
        const float *next_key = t + 1 < tokens->count ? key + size : key;
        const float *values = tokens->values + t * tokens->value_stride + column;
        /* The last token fetches the next strip, or memory would stand idle for most of a decode. */
        const int64_t ahead = t + 1 < tokens->count ? 0 : size * STRIP;
        const vf decay = splat(tokens->decays[t]);
        vf change[STRIP_VECTORS], read[STRIP_VECTORS];
        EACH_VECTOR {
            const vf value = v * LANES < columns ? load_some(values + v * LANES, columns - v * LANES) : (vf){0};
            change[v] = (value - recalled[v] * decay) * tokens->betas[t];
            recalled[v] = read[v] = (vf){0};
        }
        for (int64_t i = 0; i < size; i++) {
            const vf k = splat(key[i]), q = splat(query[i]), next = splat(next_key[i]);
            prefetch_floats(strip + i * STRIP, ahead, STRIP);
            EACH_VECTOR {
                const vf updated = fused(k, change[v], load(strip + i * STRIP + v * LANES) * decay);
                store(strip + i * STRIP + v * LANES, updated);
                read[v] = fused(q, updated, read[v]);
                recalled[v] = fused(next, updated, recalled[v]);
            }
        }
        float *outputs = tokens->outputs + t * tokens->output_stride + column;
        EACH_VECTOR if (v * LANES < columns) store_some(outputs + v * LANES, read[v], columns - v * LANES);
    }
}

OUT_OF_LINE void advance_narrow_strip(float *strip, float *padded, const delta_tokens *tokens, int64_t column,
                                      int64_t columns) {
    const int64_t size = tokens->key_size, bytes = columns * sizeof(float);
    memset(padded, 0, size * STRIP * sizeof(float));
    for (int64_t i = 0; i < size; i++) memcpy(padded + i * STRIP, strip + i * columns, bytes);
    advance_strip(padded, tokens, column, columns);
    for (int64_t i = 0; i < size; i++) memcpy(strip + i * columns, padded + i * STRIP, bytes);
}

static void gated_norm(float *y, const float *z, const nb_delta *delta) {
    rms_norm(y, y, delta->norm, delta->value_size, delta->eps);
    for (int64_t i = 0, left = delta->value_size; left > 0; i += LANES, left -= LANES) {
        const vf gate = load_some(z + i, left);
        store_some(y + i, load_some(y + i, left) * times_sigmoid(gate, gate), left);
    }
}

static void gated_delta_rule(const void *untyped, int64_t index, int worker) {
    const delta_job *job = untyped;
    const nb_delta *delta = job->delta;
    const nb_segment *segment = job->step->segments + index / delta->value_heads;
    if (!segment->rows) return;
    const int64_t head = index % delta->value_heads, size = delta->key_size, width = delta->value_size;
    float *state = continue_state(job->step, segment, head * size * width, size * width);
    float *scratch = job->scratch + worker * delta_scratch_floats(delta), *spare = scratch + 2 * DELTA_TOKENS * size;
    delta_tokens tokens = {0, size, scratch, scratch + DELTA_TOKENS * size};
    tokens.output_stride = delta->value_heads * width;
    tokens.value_stride = 2 * delta->key_heads * size + tokens.output_stride;
    for (int64_t row = segment->row, end = row + segment->rows; row < end; row += DELTA_TOKENS) {
        tokens.count = smaller(DELTA_TOKENS, end - row);
        prepare_tokens(&tokens, job, row, head);
        int64_t column = 0;
        for (; column + STRIP <= width; column += STRIP) advance_strip(state + column * size, &tokens, column, STRIP);
        if (column < width) advance_narrow_strip(state + column * size, spare, &tokens, column, width - column);
        const float *z = job->gates + row * job->gates_stride + head * width;
        for (int64_t t = 0; t < tokens.count; t++)
            gated_norm(tokens.outputs + t * tokens.output_stride, z + t * job->gates_stride, delta);
    }
}
