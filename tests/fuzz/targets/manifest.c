/* The manifest of a dump. One that is accepted says all that a load needs, as text. */
#include "client/cli/dump/manifest.h"
#include "base/text.h"
#include "client/cli/arguments/invocation.h"
#include "tests/fuzz/target.h"

static void run(reader input)
{
    invocation call = {0};
    manifest m = manifest_start(&call, ".");
    m.path = as_file(input.data, input.len);
    fault err;
    if (accepted(manifest_read(&call, &m, &err), &err)) {
        REQUIRE(text_is_utf8(m.job));
        for (const dumped_key *k = m.keys; k < m.keys + m.key_count; k++) {
            REQUIRE(text_is_utf8(k->name) && text_is_utf8(k->options));
            REQUIRE(text_is_utf8(k->configured) && k->version <= INT64_MAX);
        }
    }
    invocation_fini(&call);
}

static void seed(sow_fn *sow)
{
    char folder[DIRECTORY_BYTES];
    directory_make(folder);
    invocation call = {0};
    manifest m = manifest_start(&call, folder);
    dumped_key keys[] = {{"w", "optimizer=sgd", "lr=0.1", 7, 6}, {"t", "dim=2", "", 1, 1, true}};
    m.job = "job";
    m.keys = keys;
    m.key_count = COUNT_OF(keys);
    m.files[DUMP_IDS] = (dumped_file){.present = true, .sha256 = "00ff"};
    fault err;
    REQUIRE_THAT(manifest_write(&m, &err) == GKV_OK, "%s", err.message);
    sow_file(sow, m.path);
    invocation_fini(&call);
    directory_remove(folder);
}

const fuzz_target fuzz_manifest = {"manifest", run, seed};
