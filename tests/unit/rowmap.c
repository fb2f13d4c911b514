#include "slot/rowmap.h"

#include "math/random.h"
#include "tests/support/support.h"
#include "wire/carrier.h"

TestSuite(rowmap, .timeout = 60);

static void add(rowmap *m, uint64_t id)
{
    *row_values(rowmap_add(m, id)) = (float)id;
}

/* Among so many ids, some have the same 32-bit hash. */
Test(rowmap, finds_what_was_added_and_not_removed_through_many_splits)
{
    enum { IDS = 300000 };
    static bool present[IDS];
    static uint64_t ids[IDS];
    rowmap m;
    rowmap_init(&m, 1, true);
    for (uint64_t id = 0; id < IDS; id++) {
        add(&m, id);
        present[id] = true;
        ids[id] = id;
        uint64_t victim = random_mix(id) % (id + 1);
        rowmap_prefetch(&m, &victim, 1, 1);
        if (id % 3 == 0 && present[victim]) {
            CHECK(rowmap_remove(&m, rowmap_find(&m, victim)));
            present[victim] = false;
        }
    }
    uint32_t oldest = cell_first(&m.rows);
    uint32_t cells[ROWMAP_PREFETCH_IDS];
    for (uint64_t id = 0; id < IDS; id++) {
        if (id % ROWMAP_PREFETCH_IDS == 0)
            rowmap_find_some(&m, ids + id, IDS - id, 1, cells);
        uint32_t cell = rowmap_find(&m, id);
        CHECK(cell == (present[id] ? oldest : NO_CELL));
        CHECK(cells[id % ROWMAP_PREFETCH_IDS] == cell);
        if (present[id]) {
            CHECK(*row_values(row_at(&m.rows, cell)) == (float)id);
            oldest = cell_after(&m.rows, cell);
        }
    }
    CHECK(oldest == NO_CELL && m.rows.cells <= m.rows.count + 1);
    rowmap_fini(&m);
}

Test(rowmap, a_row_of_any_width_costs_at_most_32_bytes_more)
{
    for (uint32_t width = 1; width <= 4 * GKV_MAX_TABLE_DIM; width += 1 + width / 16) {
        rowmap m;
        rowmap_init(&m, width, true);
        cr_assert_leq(rowmap_bytes(&m, MIB) / MIB, width * sizeof(float) + 31, "width %u", width);
    }
}

static bool is_accepted_when_carried(rowmap *m)
{
    pool *memory = pool_new();
    writer text = {0};
    frame_queue blobs = {0};
    rowmap_carry(&(carrier){.out = &text, .blobs = &blobs, .pool = memory}, m);
    carrier receiver = {true, .in = {text.data, text.len}, &blobs, memory};
    rowmap copy;
    rowmap_init(&copy, 1, true);
    rowmap_carry(&receiver, &copy);
    rowmap_fini(&copy);
    frame_queue_clear(&blobs);
    writer_fini(&text);
    pool_free(memory);
    return carrier_is_well(&receiver);
}

Test(rowmap, one_that_points_outside_itself_is_not_carried)
{
    rowmap m;
    rowmap_init(&m, 1, true);
    for (uint64_t id = 0; id < 100; id++)
        add(&m, id);
    CHECK(rowmap_remove(&m, 7) && is_accepted_when_carried(&m));
    uint32_t *fields[] = {&m.rows.cells, &m.rows.count, &m.rows.oldest, &m.first_free,
                          &m.unordered};
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        *fields[i] += 1000000;
        CHECK(!is_accepted_when_carried(&m));
        *fields[i] -= 1000000;
    }
    m.mask++;
    CHECK(!is_accepted_when_carried(&m));
    m.mask--;
    row_at(&m.rows, 50)->newer = 100;
    CHECK(!is_accepted_when_carried(&m));
    rowmap_fini(&m);
}
