#include "client/cli/jobs/publication_report.h"

#include "client/cli/output/spell.h"
#include "client/cli/output/table.h"
#include "client/cli/support/must.h"

#include <inttypes.h>
#include <string.h>
#include <time.h>

#define FOLLOWERS_INDENT 4

/* The server's clock may be ahead of this one. */
static uint64_t age_s(const gkv_publication_info *p)
{
    int64_t now_s = time(NULL);
    return now_s > p->time_s ? (uint64_t)now_s - (uint64_t)p->time_s : 0;
}

static short_text spell_age(const gkv_publication_info *p)
{
    return age_s(p) ? spell_seconds((double)age_s(p)) : (short_text){"0 s"};
}

static uint64_t behind(const gkv_publication_info *p, const gkv_follower_info *f)
{
    return p->version - min_u64(f->version, p->version);
}

json_t *publication_to_json(const gkv_publication_info *p)
{
    json_t *followers = must(json_array());
    for (size_t i = 0; i < p->follower_count; i++) {
        const gkv_follower_info *f = p->followers[i];
        json_array_append_new(
            followers,
            must(json_pack("{s:o, s:o, s:o, s:o}", "name", json_of_text(f->name), "address",
                           json_of_text(f->address), "version", json_of_count(f->version), "behind",
                           json_of_count(behind(p, f)))));
    }
    return must(json_pack("{s:o, s:o, s:I, s:o, s:o, s:o, s:o}", "name", json_of_text(p->name),
                          "version", json_of_count(p->version), "time_s", (json_int_t)p->time_s,
                          "age_s", json_of_count(age_s(p)), "tensors",
                          json_of_count(p->tensor_count), "bytes", json_of_count(p->bytes),
                          "followers", followers));
}

void publications_print_table(const publication_list *list, bool in_bytes)
{
    static const char *const headings[] = {"PUBLICATION", ">TENSORS",   ">SIZE",   ">VERSION",
                                           ">AGE",        ">FOLLOWERS", ">BEHIND", NULL};
    table t = table_start(headings);
    for (size_t i = 0; i < list->count; i++) {
        const gkv_publication_info *p = list->at[i];
        uint64_t furthest = 0;
        for (size_t f = 0; f < p->follower_count; f++)
            furthest = max_u64(furthest, behind(p, p->followers[f]));
        table_add(&t, "%s", p->name);
        table_add(&t, "%" PRIu64, p->tensor_count);
        if (in_bytes)
            table_add(&t, "%" PRIu64, p->bytes);
        else
            table_add(&t, "%s", text_size(p->bytes).text);
        table_add(&t, "%" PRIu64, p->version);
        table_add(&t, "%s", spell_age(p).text);
        table_add(&t, "%zu", p->follower_count);
        table_add(&t, "%" PRIu64, furthest);
    }
    table_finish(&t, stdout, 0);
}

static int oldest_first(const void *left, const void *right)
{
    const gkv_follower_info *a = *(const gkv_follower_info *const *)left;
    const gkv_follower_info *b = *(const gkv_follower_info *const *)right;
    if (a->version != b->version)
        return a->version < b->version ? -1 : 1;
    return strverscmp(a->name, b->name);
}

static void print_followers(const gkv_publication_info *p, size_t most)
{
    static const char *const headings[] = {"FOLLOWER", "ADDRESS", ">VERSION", ">BEHIND", NULL};
    const gkv_follower_info **sorted = NEW(const gkv_follower_info *, p->follower_count);
    for (size_t i = 0; i < p->follower_count; i++)
        sorted[i] = p->followers[i];
    qsort(sorted, p->follower_count, sizeof(void *), oldest_first);
    table t = table_start(headings);
    for (size_t i = 0; i < min_u64(p->follower_count, most); i++) {
        table_add(&t, "%s", sorted[i]->name);
        table_add(&t, "%s", sorted[i]->address);
        table_add(&t, "%" PRIu64, sorted[i]->version);
        table_add(&t, "%" PRIu64, behind(p, sorted[i]));
        table_tone(&t, behind(p, sorted[i]) > 1 ? TONE_WARNING : TONE_PLAIN);
    }
    table_finish(&t, stdout, FOLLOWERS_INDENT);
    say_left_out(stdout, FOLLOWERS_INDENT, p->follower_count, most, "more follower");
    free(sorted);
}

void publications_print_followers(const publication_list *list, size_t most_followers)
{
    for (size_t i = 0; i < list->count; i++) {
        const gkv_publication_info *p = list->at[i];
        say(stdout, TONE_PLAIN, "  publication '%s': version %" PRIu64 ", %s old, %s (%s), %s",
            p->name, p->version, spell_age(p).text, spell_count(p->tensor_count, "tensor").text,
            text_size(p->bytes).text, spell_count(p->follower_count, "follower").text);
        print_followers(p, most_followers);
    }
}
