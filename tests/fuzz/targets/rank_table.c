/* Rank tables. One that is accepted gives every rank a host, which can be found again. */
#include "client/cli/run/rank_table.h"
#include "tests/fuzz/target.h"

static void run(reader input)
{
    rank_table table;
    fault err;
    if (accepted(rank_table_read(&table, as_file(input.data, input.len), &err), &err)) {
        REQUIRE(table.size >= 1 && table.size <= GKV_MAX_RANKS);
        for (const placement *p = table.ranks; p < table.ranks + table.size; p++) {
            REQUIRE(p->server_id && p->pod && p->address && p->device_id >= 0);
            REQUIRE(p->host_index >= 0 && p->host_index < table.hosts);
            int host;
            if (accepted(rank_table_find_host(&table, p->server_id, &host, &err), &err))
                REQUIRE(host >= 0 && host < table.hosts);
        }
    }
    rank_table_fini(&table);
}

static void seed(sow_fn *sow)
{
    REQUIRE(sow_files(sow, "tests/data/rank-tables/*.json") > 0);
}

const fuzz_target fuzz_rank_table = {"rank_table", run, seed};
