#include "wire/hello.h"

#include "base/text.h"
#include "wire/frame.h"

enum { MAGIC_BYTES = sizeof GREETING_MAGIC - 1, HEADER_BYTES = MAGIC_BYTES + 1 + 4 };
enum { KIND_HELLO = 1, KIND_WELCOME = 2, KIND_REFUSAL = 3 };

static size_t put_header(writer *w, uint8_t kind)
{
    put_bytes(w, GREETING_MAGIC, MAGIC_BYTES);
    put_u8(w, kind);
    return put_record(w);
}

static void put_errand(writer *w, const errand *e)
{
    put_u8(w, (uint8_t)e->kind);
    put_text(w, e->job);
    put_u64(w, e->birth);
    put_u32(w, e->slot);
    put_u8(w, e->replicas);
    put_u64(w, e->id);
    put_u64(w, e->received);
    put_u8(w, e->is_new);
    put_u8(w, e->is_gone);
    put_u8(w, e->is_durable);
    put_text(w, e->servers);
}

static void get_errand(reader *r, errand *e)
{
    e->kind = get_u8(r);
    text_copy(e->job, sizeof e->job, get_text(r, sizeof e->job - 1));
    e->birth = get_u64(r);
    e->slot = get_u32(r);
    e->replicas = get_u8(r);
    e->id = get_u64(r);
    e->received = get_u64(r);
    e->is_new = get_u8(r);
    e->is_gone = get_u8(r);
    e->is_durable = get_u8(r);
    text_copy(e->servers, sizeof e->servers, get_text(r, sizeof e->servers - 1));
    r->failed |= e->kind >= ERRAND_KIND_COUNT;
}

void hello_encode(writer *w, const hello *greeting)
{
    size_t record = put_header(w, KIND_HELLO);
    put_u32(w, greeting->version);
    put_u32(w, greeting->lane);
    put_u64(w, greeting->timeout_us);
    put_text(w, greeting->who.name);
    put_text(w, greeting->who.host);
    put_u32(w, greeting->who.pid);
    if (*greeting->offer.from || greeting->errand.kind) {
        put_text(w, greeting->offer.from);
        put_u64(w, greeting->offer.socket_id);
        put_u64(w, greeting->offer.token[0]);
        put_u64(w, greeting->offer.token[1]);
    }
    if (greeting->errand.kind)
        put_errand(w, &greeting->errand);
    put_record_end(w, record);
}

void welcome_encode(writer *w, const welcome *answer)
{
    size_t record = put_header(w, KIND_WELCOME);
    put_u32(w, answer->version);
    put_u32(w, answer->lanes);
    put_u64(w, answer->server_id);
    put_u64(w, answer->incarnation);
    if (answer->version >= 2) {
        put_u64(w, answer->machine);
        put_u32(w, answer->ring_bytes);
        put_text(w, answer->declined);
    }
    if (answer->version >= 2 && *answer->name) {
        put_text(w, answer->name);
        put_u8(w, answer->hangs_up);
        put_u8(w, answer->is_cut_off);
        put_u64(w, answer->peer_timeout_us);
        put_u32(w, answer->map_bytes);
        put_bytes(w, answer->map, answer->map_bytes);
    }
    put_record_end(w, record);
}

void refusal_encode(writer *w, const fault *why)
{
    size_t record = put_header(w, KIND_REFUSAL);
    put_fault(w, why);
    put_record_end(w, record);
}

gkv_status greeting_missing(const uint8_t *data, size_t len, size_t *missing, fault *err)
{
    if (memcmp(data, GREETING_MAGIC, min_u64(len, MAGIC_BYTES)) != 0)
        return fault_set(err, GKV_E_PROTOCOL, "it does not speak the gradkv protocol");
    size_t total = HEADER_BYTES;
    if (len >= HEADER_BYTES)
        total += get_u32(&(reader){.data = data + MAGIC_BYTES + 1, .len = 4});
    if (total > GREETING_MAX_BYTES)
        return fault_set(err, GKV_E_PROTOCOL, "its greeting has %zu bytes, but the limit is %d",
                         total, GREETING_MAX_BYTES);
    *missing = total - len;
    return GKV_OK;
}

static reader get_body(const uint8_t *data, size_t len, uint8_t *kind)
{
    reader r = {.data = data, .len = len};
    get_bytes(&r, MAGIC_BYTES);
    *kind = get_u8(&r);
    return get_record(&r);
}

static memory_offer get_offer(reader *r)
{
    memory_offer offer;
    text_copy(offer.from, sizeof offer.from, get_text(r, sizeof offer.from - 1));
    offer.socket_id = get_u64(r);
    offer.token[0] = get_u64(r);
    offer.token[1] = get_u64(r);
    return offer;
}

gkv_status hello_decode(hello *out, const uint8_t *data, size_t len, fault *err)
{
    uint8_t kind;
    reader r = get_body(data, len, &kind);
    out->version = get_u32(&r);
    out->lane = get_u32(&r);
    out->timeout_us = get_u64(&r);
    text_copy(out->who.name, PEER_TEXT_BYTES, get_text(&r, PEER_TEXT_BYTES - 1));
    text_copy(out->who.host, PEER_TEXT_BYTES, get_text(&r, PEER_TEXT_BYTES - 1));
    out->who.pid = get_u32(&r);
    out->offer = out->version >= 2 && r.len > 0 ? get_offer(&r) : (memory_offer){0};
    out->errand = (errand){0};
    if (out->version >= 2 && r.len > 0)
        get_errand(&r, &out->errand);
    if (r.failed || kind != KIND_HELLO || out->lane >= MAX_LANES)
        return fault_set(err, GKV_E_PROTOCOL, "the hello is malformed");
    if (out->version < WIRE_OLDEST_CLIENT)
        return fault_set(err, GKV_E_UNSUPPORTED,
                         "the client speaks protocol version %u, but the server needs at least %d",
                         out->version, WIRE_OLDEST_CLIENT);
    double timeout_s = (double)out->timeout_us / 1e6;
    if (timeout_s < MIN_TIMEOUT_S || timeout_s > MAX_TIMEOUT_S)
        return fault_set(err, GKV_E_PROTOCOL, "the hello's timeout is not from 50 ms to a day");
    out->version = (uint32_t)min_u64(out->version, WIRE_VERSION);
    return GKV_OK;
}

static gkv_status refusal_decode(reader *r, fault *err)
{
    uint32_t status = get_u32(r);
    const char *message = get_text(r, GREETING_MAX_BYTES);
    if (r->failed || !*message || status == GKV_OK || status > UINT8_MAX)
        return fault_set(err, GKV_E_PROTOCOL, "its refusal is malformed");
    return fault_set(err, (gkv_status)status, "%s", message);
}

static void get_cluster_fields(reader *r, welcome *out)
{
    text_copy(out->name, sizeof out->name, get_text(r, sizeof out->name - 1));
    out->hangs_up = get_u8(r);
    out->is_cut_off = get_u8(r);
    out->peer_timeout_us = get_u64(r);
    reader map = get_record(r);
    r->failed |= map.len > sizeof out->map;
    if (!r->failed && map.len > 0) {
        out->map_bytes = (uint32_t)map.len;
        memcpy(out->map, map.data, map.len);
    }
}

gkv_status welcome_decode(welcome *out, const uint8_t *data, size_t len, fault *err)
{
    uint8_t kind;
    reader r = get_body(data, len, &kind);
    if (kind == KIND_REFUSAL)
        return refusal_decode(&r, err);
    *out = (welcome){0};
    out->version = get_u32(&r);
    out->lanes = get_u32(&r);
    out->server_id = get_u64(&r);
    out->incarnation = get_u64(&r);
    bool has_more = out->version == WIRE_VERSION;
    out->machine = has_more ? get_u64(&r) : 0;
    out->ring_bytes = has_more ? get_u32(&r) : 0;
    text_escape(out->declined, sizeof out->declined,
                has_more ? get_text(&r, sizeof out->declined - 1) : "");
    if (has_more && r.len > 0)
        get_cluster_fields(&r, out);
    if (r.failed || kind != KIND_WELCOME || out->lanes == 0 || out->lanes > MAX_LANES)
        return fault_set(err, GKV_E_PROTOCOL, "its answer is not a gradkv welcome");
    if (out->version < WIRE_OLDEST_SERVER || out->version > WIRE_VERSION)
        return fault_set(err, GKV_E_UNSUPPORTED,
                         "it speaks protocol version %u, but this client needs %d: upgrade it",
                         out->version, WIRE_VERSION);
    return GKV_OK;
}
