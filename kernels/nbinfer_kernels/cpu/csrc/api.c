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

nb_status nb_add_norm(const nb_context *context, const float *x, float *residual, const float *weight, float *normed,
                      int64_t rows, int64_t width, float eps) {
    norm_job job = {x, weight, residual, normed, width, eps};
    return run(thread_count(context, rows * width), runnable_kernels(context->isa)->add_norm, &job, rows);
}

nb_status nb_rope(const nb_context *context, const nb_layout *layout, float *qkv, const float *rotation,
                  const float *norm, int64_t rows, float eps) {
    rope_job job = {layout, qkv, rotation, norm, eps};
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

static bool continues(const nb_span *span, const nb_span *next) {
    return next->row == span->row + span->rows && next->position == (int64_t)span->position + span->rows &&
           next->position % PAGE && next->history == span->history && next->raw == span->raw &&
           next->sinks == span->sinks;
}

/* A recorded step gives each guessed token a span of its own. Joined again, they read the cache once. Padding is left
 * out. Returns the number of spans, and writes them unless `joined` is NULL. */
static int64_t join_spans(const nb_step *step, nb_span *joined, int64_t *most_rows) {
    int64_t count = 0;
    nb_span last = {0};
    for (const nb_span *span = step->spans; span < step->spans + step->span_count; span++) {
        if (!span->rows) continue;
        if (count && continues(&last, span))
            last.rows += span->rows;
        else
            last = *span, count++;
        if (joined) joined[count - 1] = last;
        *most_rows = larger(*most_rows, last.rows);
    }
    return count;
}

nb_status nb_attention(const nb_context *context, const nb_layout *layout, const nb_step *step, float *y,
                       int64_t window) {
    int64_t most_rows = 0, scores = 0;
    for (const nb_span *span = step->spans; span < step->spans + step->span_count; span++) {
        if (!span_fits(layout, step, span, false, window)) return NB_BAD_SPAN;
        if (span->rows) scores += span->rows * (span->position + (int64_t)PAGE - window_start(span->position, window));
    }
    nb_step joined = *step;
    if (!(joined.span_count = join_spans(step, NULL, &most_rows))) return NB_OK;
    const int threads = thread_count(context, scores * layout->heads * layout->head_size);
    const int64_t group = layout->heads / layout->kv_heads, whole_tasks = joined.span_count * layout->kv_heads;
    /* Each part converts the pages again, so heads are split only to feed threads that would stand idle. */
    const int64_t parts = smaller(group, larger(1, threads / whole_tasks));
    cache_job job = {layout, &joined, y, window, parts, NULL, cache_scratch_floats(layout, most_rows * group)};
    job.exact = context->exact;
    job.scratch = pool_acquire(threads * job.scratch_floats * sizeof(float) + joined.span_count * sizeof(nb_span));
    if (!job.scratch) return NB_NO_MEMORY;
    nb_span *spans = (nb_span *)(job.scratch + threads * job.scratch_floats);
    join_spans(step, spans, &most_rows);
    joined.spans = spans;
    pool_run(threads, runnable_kernels(context->isa)->attention, &job, whole_tasks * parts, 1);
    pool_release();
    return NB_OK;
}
