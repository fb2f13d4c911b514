/* Fortified jumps refuse to go to another stack. */
#undef _FORTIFY_SOURCE

#include "tests/sim/os/kernel.h"

#include <errno.h>
#include <link.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#define STACK_LEAVE __sanitizer_start_switch_fiber
#define STACK_ENTER __sanitizer_finish_switch_fiber
#else
#define STACK_LEAVE(fake, bottom, bytes) ((void)(fake))
#define STACK_ENTER(fake, bottom, bytes) ((void)(fake))
#endif

#define MAX_FIBERS 512
#define STACK_BYTES (512 * KIB)
#define GUARD_BYTES (64 * KIB)
#define MAX_LOCALS_BYTES (4 * KIB)

struct fiber {
    process *owner;
    void *(*body)(void *);
    void *arg;
    bool begun, ended;
    const void *topic;
    uint64_t wake_us;

    const void *stack;
    size_t stack_bytes;
    jmp_buf registers;
    uint8_t locals[MAX_LOCALS_BYTES];
};

uint64_t sim_now_us;
dice sim_dice;
bool sim_verbose;

static process world = {"world"};
static fiber fibers[MAX_FIBERS], scheduler = {&world, .begun = true}, *running = &scheduler;
static size_t fiber_count;
static fiber *alive[MAX_FIBERS];
static size_t alive_count;

/* The program's thread-local variables, of which each fiber has a copy. */
static void *locals;
static size_t locals_bytes;

static int find_locals(struct dl_phdr_info *program, size_t size, void *arg)
{
    (void)size, (void)arg;
    locals = program->dlpi_tls_data;
    for (size_t i = 0; i < program->dlpi_phnum; i++)
        if (program->dlpi_phdr[i].p_type == PT_TLS)
            locals_bytes = program->dlpi_phdr[i].p_memsz;
    return 1;
}

static void switch_to(fiber *next);

static void begin(void)
{
    STACK_ENTER(NULL, &scheduler.stack, &scheduler.stack_bytes);
    running->body(running->arg);
    running->ended = true;
    fibers_wake(running);
    switch_to(&scheduler);
}

/* Jumps, as swapcontext() would make a system call each time. */
static void switch_to(fiber *next)
{
    static ucontext_t first;
    fiber *self = running;
    void *fake_stack = NULL;
    int saved_errno = errno;
    if (!next->begun) {
        getcontext(&first);
        first.uc_stack = (stack_t){.ss_sp = (void *)next->stack, .ss_size = next->stack_bytes};
        makecontext(&first, begin, 0);
    }
    if (self != &scheduler)
        memcpy(self->locals, locals, locals_bytes);
    if (next != &scheduler)
        memcpy(locals, next->locals, locals_bytes);
    running = next;
    if (_setjmp(self->registers) == 0) {
        STACK_LEAVE(self->ended ? NULL : &fake_stack, next->stack, next->stack_bytes);
        if (running->begun)
            _longjmp(running->registers, 1);
        running->begun = true;
        setcontext(&first);
    }
    STACK_ENTER(fake_stack, NULL, NULL);
    errno = saved_errno;
}

fiber *fiber_start(process *owner, void *(*body)(void *), void *arg)
{
    REQUIRE(fiber_count < MAX_FIBERS, "too many threads");
    fiber *f = alive[alive_count++] = &fibers[fiber_count++];
    if (!f->stack) {
        uint8_t *memory = mmap(NULL, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        REQUIRE(memory != MAP_FAILED, "no memory for a stack");
        mprotect(memory, GUARD_BYTES, PROT_NONE);
        f->stack = memory + GUARD_BYTES;
        f->stack_bytes = STACK_BYTES;
    }
    f->owner = owner;
    f->body = body;
    f->arg = arg;
    f->begun = f->ended = false;
    f->topic = NULL;
    f->wake_us = sim_now_us + below(&sim_dice, 50);
    memcpy(f->locals, scheduler.locals, locals_bytes);
    return f;
}

fiber *fiber_self(void)
{
    return running;
}

process *process_self(void)
{
    return running->owner;
}

bool fiber_ended(const fiber *f)
{
    return f->ended;
}

void fiber_join(fiber *f)
{
    while (!f->ended)
        fiber_wait(f, NEVER_US);
}

void fiber_wait(const void *topic, uint64_t until_us)
{
    running->topic = topic;
    running->wake_us = until_us;
    switch_to(&scheduler);
    running->topic = NULL;
}

void fiber_poke(fiber *f, uint64_t at_us)
{
    if (f)
        f->wake_us = min_u64(f->wake_us, at_us);
}

void fibers_wake(const void *topic)
{
    for (size_t i = 0; i < alive_count; i++)
        if (alive[i]->topic == topic)
            fiber_poke(alive[i], sim_now_us + below(&sim_dice, 20));
}

void fiber_sleep(uint64_t us)
{
    fiber_wait(NULL, sim_now_us + us);
}

void kernel_suspend(uint64_t us)
{
    sim_now_us += us;
}

/* The index of the fiber that is due first. */
static size_t choose(uint64_t *due_us)
{
    size_t chosen = 0;
    *due_us = NEVER_US;
    for (size_t i = 0; i < alive_count; i++) {
        if (alive[i]->wake_us < *due_us && !alive[i]->owner->frozen) {
            *due_us = alive[i]->wake_us;
            chosen = i;
        }
    }
    return chosen;
}

void kernel_run(uint64_t seed, uint64_t limit_us, void *(*body)(void *), void *arg)
{
    if (!locals) {
        dl_iterate_phdr(find_locals, NULL);
        REQUIRE(locals && locals_bytes <= MAX_LOCALS_BYTES, "too many thread-local variables");
        memcpy(scheduler.locals, locals, locals_bytes);
    }
    sim_dice = dice_for(seed, 0);
    sim_now_us = SECOND_US;
    fiber_count = 0;
    fiber_start(&world, body, arg);
    while (alive_count > 0) {
        uint64_t due_us;
        size_t i = choose(&due_us);
        REQUIRE(due_us <= limit_us, "it hangs");
        sim_now_us = max_u64(sim_now_us, due_us);
        switch_to(alive[i]);
        if (alive[i]->ended)
            alive[i] = alive[--alive_count];
    }
    sim_now_us = 0; /* at which the next seed's plan is shown */
}

static PRINTF_LIKE(1, 0) void say(const char *format, va_list args)
{
    printf("%11.6f %-6s ", (double)sim_now_us / SECOND_US, running->owner->name);
    vprintf(format, args);
    putchar('\n');
}

void sim_say(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    if (sim_verbose)
        say(format, args);
    va_end(args);
}

void sim_fail(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    say(format, args);
    va_end(args);
    fflush(stdout);
    _exit(EXIT_FAILURE);
}
