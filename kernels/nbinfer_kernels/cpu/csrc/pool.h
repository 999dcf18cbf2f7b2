/* The process's one thread pool, and the scratch memory that goes with it. */
#ifndef NB_POOL_H
#define NB_POOL_H

#include <stddef.h>
#include <stdint.h>

enum { POOL_MAX_THREADS = 256, POOL_ANY_RUN = 0xffff };

/* `worker` is below the `threads` given to pool_run, and no two running tasks share it. */
typedef void pool_task(const void *job, int64_t index, int worker);

/* Take the pool and `bytes` of aligned scratch memory, waiting for any other caller. NULL, with nothing taken, when
 * memory runs out. */
void *pool_acquire(size_t bytes);
void pool_release(void);

/* Run tasks 0 to count - 1, the caller among the workers. A worker claims at most `longest_run` neighbours at once:
 * long runs keep a stream of memory going, and short ones balance tasks of unequal cost. */
void pool_run(int threads, pool_task *task, const void *job, int64_t count, int longest_run);

#endif
