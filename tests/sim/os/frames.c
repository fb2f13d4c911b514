#include "tests/sim/os/frames.h"

#include "base/text.h"
#include "schema/placement.h"
#include "tests/sim/os/kernel.h"

#include <inttypes.h>

#define TYPE(name) [FRAME_##name] = #name

static const char *const type_names[FRAME_TYPE_LIMIT] = {
    TYPE(FAIL),         TYPE(DECLARE),   TYPE(CREATE),   TYPE(COMMIT),      TYPE(DELETE),
    TYPE(CONFIGURE),    TYPE(SET),       TYPE(OPEN),     TYPE(PUSH),        TYPE(PULL),
    TYPE(JOIN),         TYPE(ENTER),     TYPE(DRAIN),    TYPE(LEAVE),       TYPE(MEND),
    TYPE(WHY),          TYPE(ESTABLISH), TYPE(LIST),     TYPE(SUMMARIZE),   TYPE(JOBS),
    TYPE(DROP),         TYPE(EVICT),     TYPE(REPLY),    TYPE(REFUSAL),     TYPE(RESULT),
    TYPE(SKIPPED),      TYPE(RECEIPT),   TYPE(NOTICE),   TYPE(CUT),         TYPE(AWAIT),
    TYPE(CATALOG),      TYPE(VERIFY),    TYPE(LOAD),     TYPE(INSTALL),     TYPE(PRUNE),
    TYPE(PUSH_ROWS),    TYPE(PULL_ROWS), TYPE(SET_ROWS), TYPE(DELETE_ROWS), TYPE(SCAN),
    TYPE(BUNDLE),       TYPE(CLIP),      TYPE(SQUARES),  TYPE(DESCRIBE),    TYPE(OFFER),
    TYPE(SHARE),        TYPE(EXCUSE),    TYPE(GOODBYE),  TYPE(RETURN),      TYPE(LOOK),
    TYPE(DRAFT),        TYPE(STAGE),     TYPE(SEAL),     TYPE(PROMOTE),     TYPE(READ),
    TYPE(UNPUBLISH),    TYPE(ACK),       TYPE(RESUME),   TYPE(FILL),        TYPE(BLOB),
    TYPE(SEED),         TYPE(LOG),       TYPE(FILE),     TYPE(PROGRESS),    TYPE(FETCH),
    TYPE(UNPIN),        TYPE(CHANGES),   TYPE(REPORT),   TYPE(BEGIN_WRITE), TYPE(CONFIRM),
    TYPE(PUBLICATIONS),
};

static const char *const flag_names[] = {
    "first", "last",     "zstd",      "receipt", "empty",    "skip",     "want",      "base",
    "delta", "overflow", "torn",      "not-yet", "home",     "lookup",   "claim",     "new",
    "adopt", "everyone", "all-parts", "failed",  "orphan",   "unsigned", "exclusive", "keep",
    "pin",   "fresh",    "relayed",   "carried", "in-place", "clip",     "unused",
};

/* The simulator's keys and collectives have names of one letter. */
static void append_key(char *line, size_t line_bytes, uint64_t id)
{
    for (char name[] = "a"; *name <= 'z'; ++*name) {
        if (id == key_id(name) || id == collective_id(name)) {
            text_append(line, line_bytes, " '%s'", name);
            return;
        }
    }
    if (id != 0)
        text_append(line, line_bytes, " #%" PRIx64, id & 0xffff);
}

static void show(const frame *f, const char *whom)
{
    char line[256] = "";
    if (type_names[f->type])
        text_append(line, sizeof line, "%s", type_names[f->type]);
    else
        text_append(line, sizeof line, "type %u", f->type);
    append_key(line, sizeof line, f->key);
    if (f->len_elems > 0)
        text_append(line, sizeof line, " [%" PRIu64 "+%u]", f->offset, f->len_elems);
    if (f->type == FRAME_PUSH)
        text_append(line, sizeof line, " round %u.%u weight %g", f->epoch, f->round, f->weight);
    if (f->version > 0)
        text_append(line, sizeof line, " version %" PRIu64, f->version);
    if (f->call > 0)
        text_append(line, sizeof line, " call %u", f->call);
    for (size_t i = 0; i < COUNT_OF(flag_names); i++)
        if (f->flags >> i & 1)
            text_append(line, sizeof line, " %s", flag_names[i]);
    sim_say("  > %-6s %s", whom, line);
}

void trace_frames(frame_tracer *t, const char *whom, const uint8_t *data, size_t len)
{
    for (size_t at = 0; t->on && at < len; at++) {
        if (t->payload_left > 0) {
            t->payload_left--;
            continue;
        }
        t->header[t->header_bytes++] = data[at];
        if (t->header_bytes < FRAME_HEADER_BYTES)
            continue;
        frame f;
        fault why;
        REQUIRE(frame_decode(t->header, &f, &why) == GKV_OK, "it sends %s", why.message);
        if (f.type != FRAME_PING)
            show(&f, whom);
        t->header_bytes = 0;
        t->payload_left = f.len_bytes;
    }
}
