/* The small parsers: greetings, keys files, the daemon's configuration, addresses, slices and the
 * ids of checkpoints. */
#include "base/text.h"
#include "client/cli/values/slice.h"
#include "net/keyfile.h"
#include "server/config.h"
#include "tests/fuzz/target.h"
#include "wire/generation.h"
#include "wire/hello.h"

#include <stdlib.h>

/* Reads as a connection does: no more than it is told is missing. */
static void parse_greeting(const char *text, size_t len)
{
    const uint8_t *data = (const uint8_t *)text;
    size_t have = 0, missing = 0;
    fault err;
    do {
        have += missing;
        if (have > len || !accepted(greeting_missing(data, have, &missing, &err), &err))
            return;
        REQUIRE(have + missing <= GREETING_MAX_BYTES);
    } while (missing > 0);
    hello greeting;
    if (accepted(hello_decode(&greeting, data, have, &err), &err)) {
        REQUIRE(greeting.version >= WIRE_OLDEST_CLIENT && greeting.version <= WIRE_VERSION);
        REQUIRE(greeting.timeout_us > 0 && greeting.timeout_us <= UINT64_C(86400000000));
        REQUIRE(text_is_utf8(greeting.who.name) && text_is_utf8(greeting.who.host));
    }
    welcome answer;
    if (accepted(welcome_decode(&answer, data, have, &err), &err))
        REQUIRE(answer.lanes >= 1 && answer.lanes <= MAX_LANES);
}

static void parse_keys(const char *text, size_t len)
{
    keyfile keys;
    fault err;
    if (!accepted(keyfile_read(&keys, as_file(text, len), &err), &err))
        return;
    REQUIRE(keys.count > 0);
    for (const key_entry *e = keys.entries; e < keys.entries + keys.count; e++)
        if (!e->is_certificate)
            REQUIRE(keyfile_find_key(&keys, e->rights.name, strlen(e->rights.name)) == e);
    keyfile_fini(&keys);
}

static void parse_config(const char *text, size_t len)
{
    char *argv[] = {"gradkvd", "--threads=2", "--config", (char *)as_file(text, len), NULL};
    settings s;
    fault err;
    REQUIRE(config_from_flags(&s, 4, argv, &err) == GKV_OK);
    if (accepted(config_from_file(&s, &err), &err))
        REQUIRE(s.threads == 2);
    config_fini(&s);
}

static void parse_address(const char *text, size_t len)
{
    (void)len;
    address a, again;
    fault err;
    if (!accepted(address_parse(&a, text, &err), &err))
        return;
    REQUIRE_THAT(address_parse(&again, address_format(&a).text, &err) == GKV_OK, "%s", err.message);
    REQUIRE(strcmp(a.host, again.host) == 0 && a.port == again.port);
}

static void parse_slice(const char *text, size_t len)
{
    (void)len;
    static const shape shapes[] = {{0}, {1, {7}}, {3, {4, 0, 5}}, {3, {1 << 20, 3, 1 << 20}}};
    for (const shape *dims = shapes; dims < shapes + COUNT_OF(shapes); dims++) {
        slice s;
        fault err;
        if (!accepted(slice_parse(&s, text, dims, &err), &err))
            continue;
        uint64_t whole = 1, first, extent;
        for (uint32_t d = 0; d < dims->ndim; d++)
            whole *= dims->dims[d];
        slice_extent(&s, &first, &extent);
        REQUIRE(slice_len(&s) <= extent && extent <= whole && first <= whole - extent);
    }
}

static void parse_generation(const char *text, size_t len)
{
    (void)len;
    generation g, again;
    if (generation_parse(text, &g))
        REQUIRE(generation_parse(generation_text(g).text, &again) && !generation_compare(g, again));
}

enum { GREETING, KEYS, CONFIG, ADDRESS, SLICE, GENERATION };

static void (*const parsers[])(const char *text, size_t len) = {
    [GREETING] = parse_greeting, [KEYS] = parse_keys,   [CONFIG] = parse_config,
    [ADDRESS] = parse_address,   [SLICE] = parse_slice, [GENERATION] = parse_generation,
};

static void run(reader input)
{
    size_t choice = get_u8(&input) % COUNT_OF(parsers), len = input.len;
    char *text = rest_as_text(&input);
    parsers[choice](text, len);
    free(text);
}

static void seed(sow_fn *sow)
{
    writer w = {0};
    put_u8(&w, GREETING);
    hello_encode(&w, &(hello){WIRE_VERSION, 1, 30000000, {"a name", "a host", 7}});
    sow_writer(sow, &w);
    put_u8(&w, GREETING);
    welcome_encode(&w, &(welcome){WIRE_VERSION, 2, 3, 4});
    sow_writer(sow, &w);
    put_u8(&w, GREETING);
    refusal_encode(&w, &(fault){GKV_E_DENIED, "no"});
    sow_writer(sow, &w);

    sow_text(sow, KEYS,
             "a 0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef write x* # c\n"
             "node-* certificate admin *\r\n");
    sow_text(
        sow, CONFIG,
        "\xef\xbb\xbf[x]\nlisten = [::1]:0 ; c\n  max-memory=\"2G\"\r\nthreads=3\nkeys=%d/k\n");
    sow_text(sow, CONFIG, "data_dir = d\nsum=blas\nlog: debug\nmetrics=localhost:9\ninsecure=no");
    sow_text(sow, ADDRESS, "[::1%lo]:7411");
    sow_text(sow, ADDRESS, "localhost:1");
    sow_text(sow, SLICE, "[1, ..., -5::2]");
    sow_text(sow, SLICE, "9223372036854775807:-9223372036854775808:-1");
    sow_text(sow, GENERATION, generation_text((generation){0x6480d7a9c21f3, 12}).text);
}

const fuzz_target fuzz_small = {"small", run, seed};
