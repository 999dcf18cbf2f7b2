/* Each entry point cuts its work into tasks for the pool. No cut runs through a sum, so none can change a result. */
#include "common.h"

static nb_status run(int threads, pool_task *task, const void *job, int64_t count) {
    if (!pool_acquire(0)) return NB_NO_MEMORY;
    pool_run(threads, task, job, count, POOL_ANY_RUN);
    pool_release();
    return NB_OK;
}

const char *nb_instruction_set(int32_t index) {
    const kernel_table *kernels = runnable_kernels(index);
    return kernels ? kernels->name : NULL;
}

nb_status nb_add_norm(const nb_context *context, const float *x, float *residual, const float *weight,
                      const float *post_weight, float *normed, int64_t rows, int64_t width, float eps, float scale) {
    norm_job job = {x, weight, post_weight, residual, normed, width, eps, scale};
    return run(thread_count(context, rows * width), runnable_kernels(context->isa)->add_norm, &job, rows);
}

nb_status nb_rope(const nb_context *context, const nb_layout *layout, float *qkv, const float *rotation,
                  const float *norm, int64_t normed_heads, int64_t rows, float eps) {
    rope_job job = {layout, qkv, rotation, norm, normed_heads, eps};
    return run(thread_count(context, rows * qkv_width(layout)), runnable_kernels(context->isa)->rope, &job, rows);
}

#define EXPORT_ACTIVATION(name, value)                                                                                 \
    nb_status nb_##name(const nb_context *context, const float *gate_up, float *y, int64_t rows, int64_t width) {      \
        activation_job job = {gate_up, y, width};                                                                      \
        return run(thread_count(context, rows * width * 2), runnable_kernels(context->isa)->name, &job, rows);         \
    }
EACH_ACTIVATION(EXPORT_ACTIVATION)

static bool entries_exist(const nb_step *step, int64_t first, int64_t end) {
    for (int64_t entry = first; entry < end; entry++) {
        if (entry < 0 || entry >= step->block_count) return false;
        if (step->blocks[entry] < 0 || step->blocks[entry] >= step->cache_blocks) return false;
    }
    return true;
}

/* A wrong table would otherwise corrupt memory, far from its cause. Only entries that the kernel uses are checked. */
static bool span_fits(const nb_layout *layout, const nb_step *step, const nb_span *span, bool writing, int64_t window) {
    if (!span->rows) return true;
    if (span->rows < 0 || span->row < 0 || span->position < 0 || (int64_t)span->row + span->rows > step->rows)
        return false;
    int64_t page = span->position / PAGE, end = (int64_t)span->position % PAGE + span->rows;
    if (end > PAGE || !entries_exist(step, span->raw, span->raw + divide_up(end, layout->raw_tokens))) return false;
    if (writing)
        return !layout->bits || end < PAGE || entries_exist(step, span->history + page, span->history + page + 1);
    int64_t first_page = window_start(span->position, window) / PAGE;
    bool reads_sinks = layout->bits && page && !first_page;
    if (reads_sinks && (span->sinks < 0 || span->sinks >= step->cache_blocks)) return false;
    return entries_exist(step, span->history + first_page, span->history + page);
}

nb_status nb_cache_write(const nb_context *context, const nb_layout *layout, const nb_step *step) {
    int64_t filled_pages = 0;
    for (const nb_span *span = step->spans; span < step->spans + step->span_count; span++) {
        if (!span_fits(layout, step, span, true, 0)) return NB_BAD_SPAN;
        filled_pages += span->rows && span->position % PAGE + span->rows == PAGE;
    }
    const kernel_table *kernels = runnable_kernels(context->isa);
    /* Narrowing an element costs several times what the other kernels spend on one. */
    int64_t token_work = 8 * layout->kv_heads * layout->head_size, tasks = step->span_count * layout->kv_heads;
    int quant_threads = thread_count(context, filled_pages * PAGE * token_work);
    cache_job job = {.layout = layout, .step = step, .scratch_floats = cache_scratch_floats(layout, 0)};
    job.scratch = pool_acquire(quant_threads * job.scratch_floats * sizeof(float));
    if (!job.scratch) return NB_NO_MEMORY;
    pool_run(thread_count(context, step->rows * token_work), kernels->store_tokens, &job, tasks, POOL_ANY_RUN);
    if (layout->bits && filled_pages) pool_run(quant_threads, kernels->quantize_page, &job, tasks, 1);
    pool_release();
    return NB_OK;
}

static int32_t lookahead_of(const nb_step *step, const nb_span *span) {
    return step->lookahead ? step->lookahead[span - step->spans] : 0;
}

/* Add `next` to `group` if it goes on from there: to the next position, or as one more row of the same image. */
static bool join(row_group *group, const row_group *next) {
    nb_span *span = &group->span;
    const nb_span *more = &next->span;
    if (more->row != span->row + group->rows || next->origin != (int64_t)group->origin + group->rows ||
        more->history != span->history || more->raw != span->raw || more->sinks != span->sinks)
        return false;
    if (group->rows == span->rows && more->position == (int64_t)span->position + span->rows && more->position % PAGE)
        span->rows += more->rows;
    else if (span->rows > 1 || more->rows > 1 || more->position != span->position || group->rows == PAGE)
        return false;
    group->rows += more->rows;
    return true;
}

/* Each guessed token of a recorded step has a span of its own, and so has each token of an image. Joined again, they
 * read the cache once. Padding is left out. Returns the number of groups, and writes them unless `groups` is NULL. */
static int64_t group_rows(const nb_step *step, row_group *groups, int64_t *most_rows) {
    int64_t count = 0;
    row_group last = {0};
    for (const nb_span *span = step->spans; span < step->spans + step->span_count; span++) {
        if (!span->rows) continue;
        const row_group next = {*span, span->rows, span->position - lookahead_of(step, span)};
        if (!count || !join(&last, &next)) last = next, count++;
        if (groups) groups[count - 1] = last;
        *most_rows = larger(*most_rows, last.rows);
    }
    return count;
}

nb_status nb_attention(const nb_context *context, const nb_layout *layout, const nb_step *step, float *y,
                       const nb_attention_params *params) {
    int64_t most_rows = 0, scores = 0;
    for (const nb_span *span = step->spans; span < step->spans + step->span_count; span++) {
        if (!span->rows) continue;
        const int64_t ahead = lookahead_of(step, span), window = params->window ? params->window + ahead : 0;
        if (ahead < 0 || !span_fits(layout, step, span, false, window)) return NB_BAD_SPAN;
        scores += span->rows * (span->position + (int64_t)PAGE - window_start(span->position, window));
    }
    cache_job job = {layout, step, y, params, .group_count = group_rows(step, NULL, &most_rows)};
    if (!job.group_count) return NB_OK;
    const int threads = thread_count(context, scores * layout->heads * layout->head_size);
    const int64_t sharing = layout->heads / layout->kv_heads, whole_tasks = job.group_count * layout->kv_heads;
    /* Each part converts the pages again, so heads are split only to feed threads that would stand idle. */
    job.parts = smaller(sharing, larger(1, threads / whole_tasks));
    job.exact = context->exact;
    job.scratch_floats = cache_scratch_floats(layout, most_rows * sharing);
    job.scratch = pool_acquire(threads * job.scratch_floats * sizeof(float) + job.group_count * sizeof(row_group));
    if (!job.scratch) return NB_NO_MEMORY;
    row_group *groups = (row_group *)(job.scratch + threads * job.scratch_floats);
    group_rows(step, groups, &most_rows);
    job.groups = groups;
    pool_run(threads, runnable_kernels(context->isa)->attention, &job, whole_tasks * job.parts, 1);
    pool_release();
    return NB_OK;
}

static bool segments_fit(const nb_recurrence *step) {
    for (const nb_segment *each = step->segments; each < step->segments + step->segment_count; each++) {
        if (!each->rows) continue;
        if (each->rows < 0 || each->row < 0 || (int64_t)each->row + each->rows > step->rows) return false;
        if (each->source < -1 || each->target < 0 || larger(each->source, each->target) >= step->slots) return false;
    }
    return true;
}

nb_status nb_causal_conv(const nb_context *context, const nb_conv *conv, const nb_recurrence *step, const float *x,
                         int64_t x_stride, float *y) {
    if (!segments_fit(step)) return NB_BAD_SEGMENT;
    conv_job job = {conv, step, x, x_stride, y};
    const int threads = thread_count(context, step->rows * conv->width * conv->taps);
    const int64_t tasks = step->segment_count * divide_up(conv->width, CONV_COLUMNS);
    return run(threads, runnable_kernels(context->isa)->causal_conv, &job, tasks);
}

nb_status nb_gated_delta_rule(const nb_context *context, const nb_delta *delta, const nb_recurrence *step,
                              const float *qkv, const float *gates, int64_t gates_stride, float *y) {
    if (!segments_fit(step)) return NB_BAD_SEGMENT;
    const int threads = thread_count(context, step->rows * delta->value_heads * delta->key_size * delta->value_size);
    delta_job job = {delta, step, qkv, gates, gates_stride, y};
    if (!(job.scratch = pool_acquire(threads * delta_scratch_floats(delta) * sizeof(float)))) return NB_NO_MEMORY;
    const int64_t tasks = step->segment_count * delta->value_heads;
    pool_run(threads, runnable_kernels(context->isa)->gated_delta_rule, &job, tasks, 1);
    pool_release();
    return NB_OK;
}
