/* Work is claimed, never assigned, so a worker that is asleep or descheduled delays nobody unless it holds a task. */
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>

enum {
    /* Covers the Python between two kernels. Later a waiting thread offers its core to whoever else wants it. */
    SPIN_NS = 50 * 1000,
    /* Covers the sampling between two steps. */
    WORKER_AWAKE_NS = 1000 * 1000,
    /* A task this late has probably lost its core. Sleeping frees ours for it. */
    CALLER_AWAKE_NS = 200 * 1000,
    SCRATCH_ALIGNMENT = 128,
};

/* All that a claim depends on, in one word: a late worker cannot mix one job's limits with the next job's tasks. */
typedef union {
    struct {
        uint32_t unclaimed;
        uint16_t threads, longest_run;
    };
    uint64_t word;
} offer;

static struct {
    _Alignas(128) _Atomic uint64_t offer;
    /* Workers read these only while they hold a claim, which keeps the job from ending. */
    pool_task *task;
    const void *job;
    int64_t count;

    _Alignas(128) _Atomic int64_t unfinished;

    _Alignas(128) atomic_int sleeping_workers;
    atomic_bool caller_sleeping;
    int workers;
    void *scratch;
    size_t scratch_bytes;
} pool;

static pthread_mutex_t owner = PTHREAD_MUTEX_INITIALIZER, sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t work_offered = PTHREAD_COND_INITIALIZER, work_finished = PTHREAD_COND_INITIALIZER;

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool has_work(int worker) {
    offer seen = {.word = atomic_load(&pool.offer)};
    return seen.unclaimed && worker < seen.threads;
}

static bool is_finished(int worker) {
    (void)worker;
    return atomic_load(&pool.unfinished) == 0;
}

static bool wait_awake(bool (*ready)(int), int worker, int64_t limit_ns) {
    for (int64_t start = now_ns(), waited = 0; waited < limit_ns; waited = now_ns() - start) {
        for (int spin = 0; spin < 32; spin++) {
            if (ready(worker)) return true;
            relax();
        }
        if (waited > SPIN_NS) sched_yield();
    }
    return false;
}

/* A sleeper raises its flag and then checks its condition under the lock; the waker changes the condition and then
 * reads the flag. So no wake-up is lost, and nobody takes the lock while all are awake. */
static void wake(pthread_cond_t *condition) {
    pthread_mutex_lock(&sleep_lock);
    pthread_mutex_unlock(&sleep_lock);
    pthread_cond_broadcast(condition);
}

static void claim_and_run(int worker) {
    offer seen = {.word = atomic_load(&pool.offer)};
    while (seen.unclaimed && worker < seen.threads) {
        /* Runs shrink towards the end of the job, so that the workers finish together. */
        uint32_t run = (seen.unclaimed - 1) / (2u * seen.threads) + 1;
        if (run > seen.longest_run) run = seen.longest_run;
        offer rest = seen;
        rest.unclaimed -= run;
        if (!atomic_compare_exchange_weak(&pool.offer, &seen.word, rest.word)) continue;

        pool_task *task = pool.task;
        const void *job = pool.job;
        int64_t first = pool.count - seen.unclaimed;
        for (int64_t index = first; index < first + run; index++) task(job, index, worker);
        if (atomic_fetch_sub(&pool.unfinished, run) == run && atomic_load(&pool.caller_sleeping)) wake(&work_finished);
        seen.word = atomic_load(&pool.offer);
    }
}

static void *serve(void *number) {
    int worker = (int)(intptr_t)number;
    for (;;) {
        claim_and_run(worker);
        if (wait_awake(has_work, worker, WORKER_AWAKE_NS)) continue;
        pthread_mutex_lock(&sleep_lock);
        atomic_fetch_add(&pool.sleeping_workers, 1);
        /* Any job that could have used this worker rouses it, even one that is over by now: another will follow. */
        if (!has_work(worker)) {
            do pthread_cond_wait(&work_offered, &sleep_lock);
            while (worker >= (offer){.word = atomic_load(&pool.offer)}.threads);
        }
        atomic_fetch_sub(&pool.sleeping_workers, 1);
        pthread_mutex_unlock(&sleep_lock);
    }
    return NULL;
}

/* A thread that cannot be started costs only speed, since the others claim its share. */
static void start_workers(int wanted) {
    /* Signals sent to the process are for its own threads. Faults stay open, so that crash handlers see them. */
    sigset_t blocked, before;
    sigfillset(&blocked);
    const int faults[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT};
    for (size_t i = 0; i < sizeof faults / sizeof *faults; i++) sigdelset(&blocked, faults[i]);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    while (pool.workers < wanted) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, serve, (void *)(intptr_t)++pool.workers) == 0) pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void pool_run(int threads, pool_task *task, const void *job, int64_t count, int longest_run) {
    if (threads <= 1 || count <= 1) {
        for (int64_t index = 0; index < count; index++) task(job, index, 0);
        return;
    }
    if (pool.workers < threads - 1) start_workers(threads - 1);
    pool.task = task;
    pool.job = job;
    pool.count = count;
    atomic_store(&pool.unfinished, count);
    atomic_store(&pool.offer, ((offer){{(uint32_t)count, (uint16_t)threads, (uint16_t)longest_run}}).word);
    if (atomic_load(&pool.sleeping_workers)) wake(&work_offered);

    claim_and_run(0);
    if (wait_awake(is_finished, 0, CALLER_AWAKE_NS)) return;
    pthread_mutex_lock(&sleep_lock);
    atomic_store(&pool.caller_sleeping, true);
    while (!is_finished(0)) pthread_cond_wait(&work_finished, &sleep_lock);
    atomic_store(&pool.caller_sleeping, false);
    pthread_mutex_unlock(&sleep_lock);
}

void *pool_acquire(size_t bytes) {
    pthread_mutex_lock(&owner);
    if (!pool.scratch || bytes > pool.scratch_bytes) {
        free(pool.scratch);
        pool.scratch_bytes = bytes + SCRATCH_ALIGNMENT;
        if (posix_memalign(&pool.scratch, SCRATCH_ALIGNMENT, pool.scratch_bytes)) {
            pool.scratch = NULL;
            pool_release();
            return NULL;
        }
    }
    return pool.scratch;
}

void pool_release(void) { pthread_mutex_unlock(&owner); }

static void hold_for_fork(void) { pthread_mutex_lock(&owner); }

/* A forked child has none of the workers, whatever state they left the locks in. */
static void reset_in_child(void) {
    pool.workers = 0;
    atomic_store(&pool.sleeping_workers, 0);
    pthread_mutex_init(&sleep_lock, NULL);
    pthread_cond_init(&work_offered, NULL);
    pthread_cond_init(&work_finished, NULL);
    pool_release();
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(hold_for_fork, pool_release, reset_in_child);
}
