#include "client/cli/output/terminal.h"

#include "base/text.h"
#include "client/cli/support/must.h"

#include <locale.h>
#include <stdarg.h>
#include <string.h>
#include <strings.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include <wchar.h>

#define LINE_BYTES 8192

bool terminal_is_capable(FILE *stream)
{
    const char *term = getenv("TERM");
    return isatty(fileno(stream)) && !(term && strcmp(term, "dumb") == 0);
}

dimensions terminal_size(FILE *stream)
{
    struct winsize size;
    if (ioctl(fileno(stream), TIOCGWINSZ, &size) != 0 || size.ws_col == 0 || size.ws_row == 0)
        return (dimensions){80, 24};
    return (dimensions){size.ws_col, size.ws_row};
}

size_t terminal_width(const char *text)
{
    static locale_t utf8;
    if (!utf8)
        utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
    locale_t previous = uselocale(utf8);
    size_t width = 0;
    while (*text) {
        wchar_t c;
        int len = mbtowc(&c, text, MB_CUR_MAX);
        int columns = len > 0 ? wcwidth(c) : 1;
        width += columns < 0 ? 1 : (size_t)columns;
        text += len > 0 ? len : 1;
    }
    uselocale(previous);
    return width;
}

static bool wants_colour(void)
{
    const char *no_colour = getenv("NO_COLOR");
    return terminal_is_capable(stdout) && !(no_colour && *no_colour);
}

void put_toned(FILE *out, tone t, const char *text)
{
    static const char *const codes[] = {
        [TONE_HEADING] = "1", [TONE_GOOD] = "32", [TONE_WARNING] = "33", [TONE_BAD] = "31"};
    size_t bytes = 4 * strlen(text) + 1;
    char *safe = must(malloc(bytes));
    text_escape(safe, bytes, text);
    if (t != TONE_PLAIN && wants_colour())
        fprintf(out, "\033[%sm%s\033[m", codes[t], safe);
    else
        fputs(safe, out);
    free(safe);
}

#define FORMAT_INTO(line, format)                                                                  \
    do {                                                                                           \
        va_list args;                                                                              \
        va_start(args, format);                                                                    \
        vsnprintf(line, sizeof(line), format, args);                                               \
        va_end(args);                                                                              \
    } while (0)

void say(FILE *out, tone t, const char *format, ...)
{
    char line[LINE_BYTES];
    FORMAT_INTO(line, format);
    put_toned(out, t, line);
    fputc('\n', out);
}

void notice(const char *format, ...)
{
    char line[LINE_BYTES];
    FORMAT_INTO(line, format);
    fflush(stdout);
    say(stderr, TONE_PLAIN, "gradkv: %s", line);
}

gkv_status confirm(bool force, fault *err, const char *action_format, ...)
{
    if (force)
        return GKV_OK;
    char action[LINE_BYTES], answer[64];
    FORMAT_INTO(action, action_format);
    if (!isatty(STDIN_FILENO) || !isatty(STDERR_FILENO))
        return fault_set(err, GKV_E_DENIED, "give --force to %s: there is no terminal to ask on",
                         action);

    fputs("Really ", stderr);
    put_toned(stderr, TONE_PLAIN, action);
    fputs("? [y/N] ", stderr);
    if (!fgets(answer, sizeof answer, stdin))
        fputc('\n', stderr);
    else if (strcasecmp(answer, "y\n") == 0 || strcasecmp(answer, "yes\n") == 0)
        return GKV_OK;
    return fault_set(err, GKV_E_INTERRUPTED, "nothing was changed");
}
