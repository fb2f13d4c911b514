#include "slot/table.h"

#include "tests/support/support.h"

TestSuite(table, .timeout = 60);

static void end_round(table *t, uint64_t round)
{
    const seat alone = {0, 1, 0, 1};
    while (table_overflows(t, &alone, round))
        CHECK(table_evict(t, &alone, (eviction){100, round}));
}

Test(table, rows_expire_on_time_after_ages_are_set_for_ids_that_it_lacks)
{
    enum { ROWS = 4, LIFE = 10 };
    pool *memory = pool_new();
    key_spec spec = {GKV_DTYPE_F32, .dim = 1, .expire_after = LIFE};
    stored *p = stored_new(memory, &(definition){.info = {"rows", .spec = spec}});
    const float value = 1;
    for (uint64_t id = 1; id <= ROWS; id++) {
        p->steps = id;
        CHECK(table_set(p->table, &(row_batch){&id, 1, GKV_ARRAY_VALUE, &value}));
    }
    end_round(p->table, ROWS);
    CHECK(table_set(p->table, &(row_batch){&(uint64_t){99}, 1, GKV_ARRAY_LAST_PUSH, &value}));

    for (uint64_t round = ROWS + 1; round <= LIFE + ROWS; round++) {
        end_round(p->table, round);
        cr_assert_eq(table_rows(p->table), min_u64(ROWS, LIFE + ROWS - round));
    }
    stored_free(p);
    pool_free(memory);
}
