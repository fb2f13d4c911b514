/* The map, the heap, the list, the byte cursors and the memory budget. */
#include "base/budget.h"
#include "base/bytes.h"
#include "base/heap.h"
#include "base/list.h"
#include "base/map.h"

#include <criterion/criterion.h>
#include <pthread.h>
#include <stdlib.h>

TestSuite(containers, .timeout = 60);

Test(containers, a_map_agrees_with_an_array)
{
    enum { KEYS = 300 };
    static bool present[KEYS];
    map m = {0};
    size_t count = 0, disagreements = 0;
    srand48(1);
    for (int step = 0; step < 20000; step++) {
        uint64_t index = (uint64_t)lrand48() % KEYS;
        if (present[index])
            map_remove(&m, index * index << 40);
        else
            disagreements += !map_put(&m, index * index << 40, &present[index]);
        present[index] = !present[index];
        count += present[index] ? 1 : -1;
        for (uint64_t i = 0; i < KEYS; i++)
            disagreements += map_get(&m, i * i << 40) != (present[i] ? &present[i] : NULL);
    }
    cr_assert_eq(disagreements, 0);
    cr_assert_eq(m.count, count);
    map_fini(&m);
    map_remove(&m, 0);
    cr_assert_null(map_get(&m, 0));
}

typedef struct digit {
    int value;
    list link;
} digit;

Test(containers, a_list_keeps_its_order_while_items_leave)
{
    digit digits[5];
    list head;
    list_init(&head);
    for (int i = 0; i < 5; i++) {
        digits[i].value = i + 1;
        list_append(&head, &digits[i].link);
    }
    int visited = 0, left = 0;
    LIST_EACH (digit, d, &head, link) {
        visited = 10 * visited + d->value;
        if (d->value % 2)
            list_remove(&d->link);
    }
    list_remove(&digits[0].link);
    for (const digit *d; (d = LIST_POP(&head, digit, link));)
        left = 10 * left + d->value;
    cr_assert_eq(visited, 12345);
    cr_assert_eq(left, 24);
    cr_assert(list_empty(&head));
}

/* Its length wanders, so it grows and empties, with items in their order and out of it. */
Test(containers, a_heap_agrees_with_a_search_for_the_oldest_of_the_highest)
{
    enum { ITEMS = 20000, GONE = -1 };
    static int priorities[ITEMS];
    heap h = {0};
    size_t pushed = 0, oldest = 0, disagreements = 0;
    srand48(1);
    while (oldest < ITEMS) {
        if (pushed < ITEMS && (h.count == 0 || lrand48() % 2)) {
            priorities[pushed] = pushed / 2000 % 2 && lrand48() % 8 == 0 ? (int)(lrand48() % 3) : 1;
            disagreements += !heap_push(&h, priorities[pushed], &priorities[pushed]);
            pushed++;
            continue;
        }
        int *first = &priorities[oldest];
        for (size_t i = oldest; i < pushed; i++)
            first = priorities[i] > *first ? &priorities[i] : first;
        disagreements += heap_top(&h) != first;
        disagreements += heap_pop(&h) != first;
        *first = GONE;
        while (oldest < pushed && priorities[oldest] == GONE)
            oldest++;
    }
    cr_assert_eq(disagreements, 0);
    cr_assert_null(heap_pop(&h));
    heap_fini(&h);
}

Test(containers, a_heap_that_never_empties_reuses_its_memory)
{
    heap h = {0};
    bool ok = heap_push(&h, 0, &h);
    for (int i = 0; i < 10000; i++)
        ok &= heap_push(&h, 0, &h) && heap_pop(&h);
    cr_assert(ok);
    cr_assert_lt(h.passed + h.capacity, 100);
    heap_fini(&h);
}

Test(containers, fields_are_little_endian_and_survive_the_move_to_the_heap)
{
    uint8_t small[4];
    writer w = WRITER_ON(small);
    put_u16(&w, 0x0102);
    put_i32(&w, -2);
    put_f64(&w, 1);
    put_text(&w, "hi");
    static const char expected[] = "\2\1\xfe\xff\xff\xff\0\0\0\0\0\0\xf0\x3f\2\0\0\0hi";
    cr_assert_eq(w.len, sizeof expected);
    cr_assert_arr_eq(w.data, expected, sizeof expected);

    reader r = {w.data, w.len};
    cr_assert_eq(get_u16(&r), 0x0102);
    cr_assert_eq(get_i32(&r), -2);
    cr_assert_eq(get_f64(&r), 1);
    cr_assert_str_eq(get_text(&r, 2), "hi");
    cr_assert(!r.failed && r.len == 0);
    writer_fini(&w);
}

Test(containers, a_reader_that_ran_out_stays_failed)
{
    reader r = {(const uint8_t *)"\1\2\3", 3};
    cr_assert_eq(get_u32(&r), 0);
    cr_assert_eq(get_u8(&r), 0);
    cr_assert(r.failed);
}

Test(containers, a_bad_text_fails_the_reader)
{
    static const char texts[][9] = {
        "\4\0\0\0four", /* over the limit */
        "\3\0\0\0a\0b", /* a NUL inside */
        "\2\0\0\0abc",  /* none at the end */
        "\1\0\0\0\xff", /* not UTF-8 */
        "\xff\xff\xff\xff",
    };
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        reader r = {(const uint8_t *)texts[i], sizeof texts[i]};
        cr_assert_str_eq(get_text(&r, 3), "");
        cr_assert(r.failed, "texts[%zu]", i);
    }
}

Test(containers, a_record_hides_fields_that_the_reader_does_not_know)
{
    writer w = {0};
    size_t start = put_record(&w);
    put_u8(&w, 1);
    put_u64(&w, 2);
    put_record_end(&w, start);
    put_u8(&w, 3);

    reader r = {w.data, w.len}, record = get_record(&r);
    cr_assert_eq(get_u8(&record), 1);
    cr_assert_eq(get_u8(&r), 3);

    reader cut = {w.data, w.len - 2};
    cr_assert(get_record(&cut).failed && cut.failed);
    writer_fini(&w);
}

Test(containers, a_budget_takes_from_all_levels_or_none)
{
    budget daemon = {.limit_bytes = 100, .label = "the limit"};
    budget job = {.limit_bytes = 80, .label = "the quota", .parent = &daemon};
    fault err;
    cr_assert_eq(budget_reserve(&daemon, 50, &err), GKV_OK);
    cr_assert_eq(budget_reserve(&job, 51, &err), GKV_E_MEMORY);
    cr_assert_not_null(strstr(err.message, "the limit"));
    cr_assert_eq(budget_reserve(&job, UINT64_MAX, &err), GKV_E_MEMORY);
    cr_assert_not_null(strstr(err.message, "the quota"));
    cr_assert(job.used_bytes == 0 && daemon.used_bytes == 50);

    cr_assert_eq(budget_reserve(&job, 50, &err), GKV_OK);
    budget_release(&job, 20);
    cr_assert(job.used_bytes == 30 && daemon.used_bytes == 80);
    cr_assert_eq(budget_reserve(NULL, UINT64_MAX, &err), GKV_OK);
}

static void *take_all(void *own)
{
    fault err;
    while (budget_reserve(own, 1, &err) == GKV_OK)
        continue;
    return NULL;
}

Test(containers, threads_together_get_exactly_the_budget)
{
    budget shared = {.limit_bytes = 1000000, .label = "the limit"}, own[4];
    pthread_t threads[4];
    for (int i = 0; i < 4; i++) {
        own[i] = (budget){.limit_bytes = UINT64_MAX, .parent = &shared};
        cr_assert_eq(pthread_create(&threads[i], NULL, take_all, &own[i]), 0);
    }
    uint64_t taken = 0;
    for (int i = 0; i < 4; i++) {
        pthread_join(threads[i], NULL);
        taken += own[i].used_bytes;
    }
    cr_assert_eq(taken, shared.limit_bytes);
}
