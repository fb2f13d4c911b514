#include "server/inifile.h"

#include <ctype.h>
#include <ini.h>
#include <string.h>

/* Debian's inih lets a program raise the limit of 200 bytes a line. */
extern int ini_max_line __attribute__((weak)); // NOLINT(readability-redundant-declaration)

enum { LINE_BYTES = 4096 };

typedef struct parser {
    FILE *file;
    unsigned line;
    inifile_fn *on_setting;
    void *arg;
    gkv_status status;
    fault *err;
} parser;

/* The next byte, with any line end as '\n' and a no-break space as a space. */
static int next_byte(FILE *file)
{
    int c = getc(file);
    if (c != '\r' && c != 0xc2)
        return c;
    int next = getc(file);
    if (c == 0xc2 && next == 0xa0)
        return ' ';
    if (c != '\r' || next != '\n')
        ungetc(next, file);
    return c == '\r' ? '\n' : c;
}

/* Drops indentation, which inih would take for the rest of the previous value, and '#' comments. */
static char *next_line(char *out, int out_bytes, void *arg)
{
    parser *p = arg;
    int c = p->status == GKV_OK ? next_byte(p->file) : EOF, len = 0;
    if (c == EOF)
        return NULL;
    p->line++;
    for (bool comment = false; c != EOF && c != '\n'; c = next_byte(p->file)) {
        comment |= c == '#' && (len == 0 || isspace((unsigned char)out[len - 1]));
        if (c == '\0')
            p->status = fault_set(p->err, GKV_E_INVALID, "this is not UTF-8 text");
        else if (len == out_bytes - 1)
            p->status = fault_set(p->err, GKV_E_INVALID, "longer than %d bytes", len);
        if (p->status != GKV_OK)
            return NULL;
        if (!comment && (len > 0 || !isspace(c)))
            out[len++] = (char)c;
        if (len == 3 && memcmp(out, "\xef\xbb\xbf", 3) == 0)
            len = 0;
    }
    out[len] = '\0';
    return out;
}

static int on_pair(void *arg, const char *section, const char *name, const char *value)
{
    (void)section;
    parser *p = arg;
    char bare[LINE_BYTES];
    int len = (int)strlen(value);
    int quoted = len >= 2 && strchr("\"'", *value) && value[len - 1] == *value;
    snprintf(bare, sizeof bare, "%.*s", len - 2 * quoted, value + quoted);
    p->status = p->on_setting(p->arg, name, bare, p->line, p->err);
    return 1;
}

gkv_status inifile_read(const char *path, inifile_fn *on_setting, void *arg, fault *err)
{
    parser p = {.file = fopen(path, "re"), .on_setting = on_setting, .arg = arg, .err = err};
    if (!p.file)
        return fault_errno(err, "cannot open %s", path);
    if (&ini_max_line)
        ini_max_line = LINE_BYTES;
    int bad_line = ini_parse_stream(next_line, &p, on_pair, &p);
    if (ferror(p.file))
        p.status = fault_errno(err, "cannot read %s", path);
    else if (bad_line < 0)
        p.status = fault_no_memory(err);
    else if (bad_line > 0)
        p.status =
            fault_set(err, GKV_E_INVALID, "%s, line %d: expected 'name = value'", path, bad_line);
    else if (p.status != GKV_OK)
        fault_prefix(err, "%s, line %u", path, p.line);
    fclose(p.file);
    return p.status;
}
