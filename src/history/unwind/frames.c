/* Frames of many shapes for the unwinder's tests, as C or as C++. Each calls `next(argument)`. */

#include <alloca.h>
#include <signal.h>
#include <stdlib.h>

typedef void (*next_t)(void *);

/* Keeps `pointer` alive until here, which also stops the call before from becoming a jump. */
#define KEEP(pointer) __asm__ volatile("" : : "r"(pointer) : "memory")

#ifdef __cplusplus
struct Guard {
    ~Guard() { KEEP(this); }
};
#define SCOPE Guard guard;
extern "C" {
#else
#define SCOPE
#endif

/* Builds that differ only in PADDING have the same code addresses, but different rules. */
void padded(next_t next, void *argument) {
    SCOPE
    char padding[PADDING] = {0};
    KEEP(padding);
    next(argument);
    KEEP(padding);
}

void variable(next_t next, void *argument) {
    SCOPE
    void *room = alloca(16 + (size_t)argument % 256);
    next(argument);
    KEEP(room);
}

struct call {
    next_t next;
    void *argument;
};

static int compare(const void *first, const void *second) {
    const struct call *call = (const struct call *)first;
    call->next(call->argument);
    return first == second;
}

void through_libc(next_t next, void *argument) {
    struct call calls[2] = {{next, argument}, {next, argument}};
    qsort(calls, 2, sizeof *calls, compare);
}

/* GCC describes a frame that is both realigned and variable with a DWARF expression. */
void realigned(next_t next, void *argument) {
    char line[64] __attribute__((aligned(64)));
    void *room = alloca(16 + (size_t)argument % 256);
    KEEP(line);
    next(argument);
    KEEP(room);
}

static struct call pending;

static void handle(int signal) {
    pending.next(pending.argument);
    KEEP(signal);
}

void in_a_handler(next_t next, void *argument) {
    pending.next = next;
    pending.argument = argument;
    void (*before)(int) = signal(SIGUSR1, handle);
    raise(SIGUSR1);
    signal(SIGUSR1, before);
}

#ifdef __cplusplus
}
#endif
