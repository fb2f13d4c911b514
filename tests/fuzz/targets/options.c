/* The options of connections, of keys and of configure. A key's must survive the wire. */
#include "client/lib/settings.h"
#include "tests/fuzz/target.h"

#include <stdio.h>
#include <stdlib.h>

enum { CONNECTION, CHANGE, KEY /* and up, by dtype */ };

static void parse_connection(const char *text)
{
    settings s;
    fault err;
    if (accepted(settings_init(&s, text, &err), &err) && s.role == ROLE_WORKER) {
        REQUIRE(s.size >= 1 && s.size <= GKV_MAX_RANKS);
        REQUIRE(s.rank == RANK_ANY || s.rank < s.size);
        char term_text[TERM_TEXT_BYTES];
        settings_format(&s, "servers", term_text, sizeof term_text);
        require_printable(term_text);
    }
    settings_fini(&s);
}

static void parse_change(const char *text)
{
    hyper_change sent, got;
    fault err;
    if (!accepted(hyper_change_parse(&sent, text, &err), &err))
        return;
    writer w = {0};
    put_hyper_change(&w, &sent);
    reader r = reader_of(w.data, w.len);
    REQUIRE_THAT(get_hyper_change(&r, &got, &err) == GKV_OK, "%s", err.message);
    REQUIRE(got.mask == sent.mask);
    writer_fini(&w);
}

static void parse_key(const char *text, gkv_dtype dtype)
{
    spec_draft draft = {0};
    fault err;
    if (!accepted(spec_draft_parse(&draft, text, &err), &err))
        return;
    uint64_t len = 1;
    for (uint32_t d = 0; d < draft.spec.shape.ndim; d++)
        len *= draft.spec.shape.dims[d];
    key_spec sent, got;
    if (!accepted(spec_resolve(&sent, dtype, len, &draft, NULL, &err), &err))
        return;
    writer w = {0};
    put_spec(&w, &sent);
    reader r = reader_of(w.data, w.len);
    REQUIRE_THAT(get_spec(&r, &got, &err) == GKV_OK, "%s", err.message);
    char before[OPTION_VALUE_BYTES], after[OPTION_VALUE_BYTES];
    REQUIRE_THAT(!spec_differ(&sent, &got, before, after), "%s became %s", before, after);
    writer_fini(&w);
}

static void run(reader input)
{
    int choice = get_u8(&input) % (KEY + GKV_DTYPE_BOOL);
    char *text = rest_as_text(&input);
    if (choice == CONNECTION)
        parse_connection(text);
    else if (choice == CHANGE)
        parse_change(text);
    else
        parse_key(text, GKV_DTYPE_F32 + choice - KEY);
    free(text);
}

static void seed(sow_fn *sow)
{
    sow_text(sow, CONNECTION,
             "servers=127.0.0.1:1,[::1]:2 job='a b' rank=auto size=3 timeout=2.5m");
    sow_text(sow, CONNECTION, "root=localhost size=2 rank=1 algorithm=ring name=\"x\\\"y\"");
    sow_text(sow, CHANGE, "lr=1e-4 momentum=0.5");
    sow_text(sow, KEY, "shape=784x10 optimizer=adam lr=1e-3 codec=topk ratio=0.1 pull_codec=2bit");
    sow_text(sow, KEY, "shape=scalar consistency=async staleness=3 optimizer=sgd zstd=on");
    for (size_t i = 0; gkv_option(i); i++) {
        const gkv_option_info *o = gkv_option(i);
        char text[200];
        snprintf(text, sizeof text, "%s=%s", o->name, *o->fallback ? o->fallback : "1");
        sow_text(sow, o->of_key ? KEY : CONNECTION, text);
    }
}

const fuzz_target fuzz_options = {"options", run, seed};
