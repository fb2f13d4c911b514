#include "client/cli/output/screen.h"

#include "client/cli/output/terminal.h"
#include "client/cli/support/must.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <termios.h>
#include <unistd.h>

/* The alternate screen, with no cursor. */
#define ENTER "\033[?1049h\033[?25l"
#define LEAVE "\033[?25h\033[?1049l"
#define HOME "\033[H"
#define CLEAR_BELOW "\033[J"
#define PLAIN "\033[m"

static const int signals[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGWINCH};

static struct termios original;
static bool has_keyboard;

static void switch_terminal(bool ours)
{
    struct termios mode = original;
    if (ours)
        mode.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
    if (has_keyboard)
        tcsetattr(STDIN_FILENO, TCSANOW, &mode);
    const char *codes = ours ? ENTER : LEAVE;
    (void)!write(STDOUT_FILENO, codes, strlen(codes));
}

/* Gives the terminal back, takes the signal's usual effect, and goes on if that was to stop. */
static void on_signal(int signal_number)
{
    if (signal_number == SIGWINCH)
        return; /* it has cut the wait short */
    int saved_errno = errno;
    struct sigaction ours;
    switch_terminal(false);
    sigaction(signal_number, &(struct sigaction){.sa_handler = SIG_DFL}, &ours);
    raise(signal_number);
    sigaction(signal_number, &ours, NULL);
    switch_terminal(true);
    errno = saved_errno;
}

static void handle_signals(void (*handler)(int))
{
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        sigaction(signals[i],
                  &(struct sigaction){.sa_handler = handler, .sa_flags = SA_NODEFER | SA_RESTART},
                  NULL);
}

void screen_init(screen *s)
{
    has_keyboard = tcgetattr(STDIN_FILENO, &original) == 0;
    *s = (screen){.reads_keys = has_keyboard};
    handle_signals(on_signal);
    switch_terminal(true);
}

void screen_fini(screen *s)
{
    switch_terminal(false);
    handle_signals(SIG_DFL);
    *s = (screen){0};
}

FILE *screen_begin(screen *s)
{
    return s->frame = must(open_memstream(&s->text, &s->len));
}

/* The length in bytes of as much of `line` as fits, whose only control codes are colours. */
static size_t fit(const char *line, size_t columns)
{
    size_t len = 0;
    for (size_t used = 0; line[len];) {
        if (line[len] == '\033') {
            len += strcspn(line + len, "m") + 1;
            continue;
        }
        char character[8] = {line[len]};
        for (size_t i = 1; i < 4 && (line[len + i] & 0xc0) == 0x80; i++)
            character[i] = line[len + i];
        used += terminal_width(character);
        if (used > columns)
            break;
        len += strlen(character);
    }
    return len;
}

void screen_show(screen *s)
{
    fclose(s->frame);
    dimensions size = terminal_size(stdout);
    fputs(HOME, stdout);
    /* Long lines wrap, since a message's end names the culprit. The last row and column stay free,
     * as writing there scrolls. */
    size_t rows = 1;
    for (char *rest = s->text, *line; (line = strsep(&rest, "\n")) && rest;) {
        do {
            size_t len = fit(line, max_u64(size.columns, 3) - 1);
            if (rows++ < size.rows)
                printf("%.*s" CLEAR_TO_LINE_END "\n", (int)len, line);
            line += len;
        } while (*line);
    }
    fputs(PLAIN CLEAR_BELOW, stdout);
    fflush(stdout);
    free(s->text);
}

bool screen_wait(screen *s, uint64_t timeout_us)
{
    struct pollfd keyboard = {s->reads_keys ? STDIN_FILENO : -1, POLLIN};
    if (poll(&keyboard, 1, (int)(timeout_us / 1000)) <= 0)
        return true;
    char keys[64] = "";
    s->reads_keys = read(STDIN_FILENO, keys, sizeof keys - 1) > 0;
    return !strpbrk(keys, "qQ");
}
