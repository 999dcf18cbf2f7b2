/* The best outputs of a float weight, cut into tasks. ops/screen.h has the method. */
#include "common.h"

enum {
    ROWS_AT_ONCE = 32, /* bounds the scores' memory */
    SECTION_OUTPUTS = 8192,
};

static screen_parts split_screen(const nb_context *context, const nb_weight *weight, arena *memory) {
    const int64_t inputs = round_up(weight->inputs, BLOCK), outputs = weight->outputs;
    screen_parts parts = {weight, {NULL, weight->bias, outputs, inputs, NB_QUANT, .bits = 4, .group_size = inputs}};
    parts.coarse.data = take(memory, nb_packed_bytes(context, &parts.coarse));
    parts.means = take(memory, inputs * sizeof(float));
    parts.spreads = take(memory, inputs * sizeof(float));
    parts.dither = take(memory, inputs * sizeof(float));
    parts.steps = take(memory, outputs * sizeof(float));
    parts.lengths = take(memory, outputs * sizeof(float));
    return parts;
}

int64_t nb_screen_bytes(const nb_context *context, const nb_weight *weight) {
    arena memory = {0};
    split_screen(context, weight, &memory);
    return memory.bytes;
}

nb_status nb_build_screen(const nb_context *context, const nb_screen *screen) {
    const kernel_table *kernels = runnable_kernels(context->isa);
    arena memory = {0};
    screen_parts parts = split_screen(context, screen->weight, &(arena){screen->data});
    const int64_t inputs = parts.coarse.inputs, outputs = parts.coarse.outputs;
    const int threads = thread_count(context, outputs * inputs);
    coarsen_job job = {&parts, .scratch_floats = 2 * inputs};
    take(&memory, threads * job.scratch_floats * sizeof(float));
    if (!acquire_arena(&memory)) return NB_NO_MEMORY;
    job.scratch = (float *)memory.base;
    pool_run(threads, kernels->survey_columns, &parts, inputs / BLOCK, POOL_ANY_RUN);
    int64_t panels = divide_up(outputs, panel_outputs(&parts.coarse, kernels->lanes));
    pool_run(threads, kernels->coarsen_panel, &job, panels, POOL_ANY_RUN);
    pool_release();
    return NB_OK;
}

static void plan_best(const nb_context *context, best_job *job, int64_t rows, arena *memory) {
    const nb_weight *coarse = &job->screen->coarse;
    job->coarse = plan_linear(context, coarse, rows, memory);
    job->coarse.x = job->scaled_x = take(memory, rows * coarse->inputs * sizeof(float));
    job->coarse.y = take(memory, rows * coarse->outputs * sizeof(float));
    job->margins = take(memory, rows * sizeof(screen_margin));
}

static nb_status best_of_few(const nb_context *context, best_job job, int64_t rows) {
    const kernel_table *kernels = runnable_kernels(context->isa);
    arena memory = {0};
    plan_best(context, &job, rows, &memory);
    if (!acquire_arena(&memory)) return NB_NO_MEMORY;
    plan_best(context, &job, rows, &memory);
    const int threads = thread_count(context, rows * job.screen->weight->outputs);
    pool_run(threads, kernels->prepare_screening, &job, rows, 1);
    run_linear(context, &job.coarse);
    pool_run(threads, kernels->set_bar, &job, rows, 1);
    pool_run(threads, kernels->rescore, &job, rows * divide_up(job.screen->weight->outputs, job.section_outputs), 1);
    pool_run(threads, kernels->rank, &job, rows, 1);
    pool_release();
    return NB_OK;
}

nb_status nb_best(const nb_context *context, const nb_screen *screen, const float *x, const uint32_t *allowed,
                  float *values, int64_t *indexes, int64_t rows, int64_t k) {
    const nb_context rounding = {context->isa, context->threads, .exact = false};
    const screen_parts parts = split_screen(context, screen->weight, &(arena){screen->data});
    const int64_t inputs = screen->weight->inputs, words = divide_up(screen->weight->outputs, 32);
    nb_status status = NB_OK;
    for (int64_t row = 0; row < rows && !status; row += ROWS_AT_ONCE) {
        best_job job = {&parts, x + row * inputs, allowed ? allowed + row * words : NULL};
        job.values = values + row * k, job.indexes = indexes + row * k;
        job.k = k, job.section_outputs = SECTION_OUTPUTS;
        status = best_of_few(&rounding, job, smaller(ROWS_AT_ONCE, rows - row));
    }
    return status;
}
