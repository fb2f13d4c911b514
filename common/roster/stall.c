#include "roster/stall.h"

#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>

void stall_init(stall *s, const char *key, uint64_t round, uint64_t since_us)
{
    s->key = key;
    s->round = round;
    s->since_us = since_us;
    s->missing_count = 0;
    *s->text = '\0';
}

void stall_say(stall *s, const char *format, ...)
{
    char raw[sizeof s->text];
    va_list args;
    va_start(args, format);
    vsnprintf(raw, sizeof raw, format, args);
    va_end(args);
    text_escape(s->text, sizeof s->text, raw);
}

void stall_word(stall *s, const run *r, const char *subject, const char *deed)
{
    enum { MOST_NAMED = 8 };
    char raw[sizeof s->text];
    uint32_t named = (uint32_t)min_u64(s->missing_count, MOST_NAMED);
    snprintf(raw, sizeof raw, "%s: ", subject);
    for (uint32_t i = 0; i < named; i++) {
        const char *joint = i == 0 ? "" : i + 1 == s->missing_count ? " and " : ", ";
        text_append(raw, sizeof raw, "%s%s", joint, run_name(r, s->missing[i]).text);
    }
    if (named < s->missing_count)
        text_append(raw, sizeof raw, " and %u more", s->missing_count - named);
    text_append(raw, sizeof raw, " %s not %s", s->missing_count == 1 ? "has" : "have", deed);
    text_escape(s->text, sizeof s->text, raw);
}

bool run_explain_drain(const run *r, stall *out)
{
    stall_init(out, "drain", 0, UINT64_MAX);
    for (uint32_t rank = 0; rank < r->size; rank++) {
        if (r->members[rank].state == MEMBER_DRAINING)
            out->since_us = min_u64(out->since_us, r->members[rank].changed_us);
        if (member_counts(&r->members[rank]))
            out->missing[out->missing_count++] = rank;
    }
    stall_word(out, r, "the others to finish", "got there");
    return out->since_us != UINT64_MAX;
}
