/* Records what Python's faulthandler cannot: the fault's address, the signal's sender and the native stack.
 * It is a library of its own, so that it still works when the kernels' library is the broken one. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#if defined(__GLIBC__) || defined(__APPLE__)
#include <execinfo.h>
#else
#define backtrace(frames, limit) 0
#define backtrace_symbols_fd(frames, depth, descriptor)
#endif

#define MAX_FRAMES 64
#define STACK_BYTES (256 * 1024)

static const int fatal_signals[] = {SIGSEGV, SIGABRT, SIGBUS, SIGILL, SIGFPE};
static struct sigaction previous[NSIG];
static int trace_descriptor = -1;
static int reported;

static void put(const char *text) {
    if (write(trace_descriptor, text, strlen(text)) < 0) return;
}

/* printf is not safe in a signal handler. */
static void put_field(const char *name, uintptr_t value) {
    char digits[] = "=0x0000000000000000\n";
    for (int i = 18; value; i--, value >>= 4) digits[i] = "0123456789abcdef"[value & 15];
    put(name);
    put(digits);
}

static void put_stack(void) {
    void *frames[MAX_FRAMES];
    backtrace_symbols_fd(frames, backtrace(frames, MAX_FRAMES), trace_descriptor);
}

static void on_fatal(int number, siginfo_t *info, void *context) {
    (void)context;
    /* Pool threads often fault together. The first reports, and then ends the process for all. */
    if (__atomic_exchange_n(&reported, 1, __ATOMIC_SEQ_CST)) {
        sleep(5);
        signal(number, SIG_DFL);
    } else {
        int sent = info->si_code <= 0 || info->si_code == SI_USER;
        if (!sent) put_field("address", (uintptr_t)info->si_addr);
        if (sent && info->si_pid != getpid()) put_field("sender", (uintptr_t)info->si_pid);
        /* Unwinding a smashed stack may deadlock. */
        alarm(10);
        put_stack();
        sigaction(number, &previous[number], NULL);
    }
    raise(number);
}

static void on_request(int number, siginfo_t *info, void *context) {
    (void)info, (void)context;
    put_stack();
    if (previous[number].sa_handler != SIG_DFL && previous[number].sa_handler != SIG_IGN)
        previous[number].sa_handler(number);
}

static void handle(int number, void (*handler)(int, siginfo_t *, void *), int flags) {
    struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO | SA_ONSTACK | flags};
    sigemptyset(&action.sa_mask);
    sigaction(number, &action, &previous[number]);
}

/* Call this after faulthandler is set up: its handlers run after ours. */
void nbinfer_trace_install(int descriptor, int request_signal) {
    void *frame;
    (void)backtrace(&frame, 1); /* loads the unwinder now, since a handler cannot */
    stack_t stack = {.ss_sp = malloc(STACK_BYTES), .ss_size = STACK_BYTES};
    if (stack.ss_sp) sigaltstack(&stack, NULL);
    trace_descriptor = descriptor;
    for (size_t i = 0; i < sizeof fatal_signals / sizeof *fatal_signals; i++) handle(fatal_signals[i], on_fatal, 0);
    handle(request_signal, on_request, SA_RESTART);
}
