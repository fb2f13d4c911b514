/* Strands, groups and portions, against plain formulas. */
#include "codec/codec.h"
#include "schema/strand.h"
#include "schema/topology.h"
#include "tests/support/support.h"

#include <math.h>

#define CHUNK ((uint64_t)CODEC_CHUNK_ELEMS)

TestSuite(spreading, .timeout = 60);

static void check_strand(const strand *s)
{
    CHECK(s->stripe % CHUNK == 0 && PAGE_ELEMS % s->stripe == 0);
    uint64_t n = 0;
    for (uint64_t at = 0; at < s->part_len; at++) {
        bool is_own = at / s->stripe % s->count == s->index;
        CHECK(strand_has(s, at) == is_own);
        if (!is_own)
            continue;
        CHECK(strand_at(s, n) == at);
        CHECK(strand_run(s, n++) == min_u64(s->stripe - at % s->stripe, s->part_len - at));
    }
    CHECK(n > 0 && strand_len(s) == n);
    CHECK(strand_at(s, n) == s->part_len);
}

Test(spreading, strands_deal_out_every_element_once)
{
    const uint64_t lens[] = {1, CHUNK, CHUNK + 1, 6 * CHUNK, 7 * CHUNK - 1, 130 * CHUNK + 5};
    for (size_t i = 0; i < COUNT_OF(lens); i++) {
        CHECK(strands_most(lens[i]) == (lens[i] + CHUNK - 1) / CHUNK);
        for (uint32_t count = 1; count <= min_u64(4, strands_most(lens[i])); count++) {
            for (uint32_t index = 0; index < count; index++) {
                strand s = strand_of(lens[i], index, count);
                check_strand(&s);
            }
        }
    }
}

Test(spreading, stripes_grow_while_a_strand_keeps_32)
{
    CHECK(strand_of(CHUNK, 0, 1).stripe == PAGE_ELEMS);
    for (uint64_t stripe = 2 * CHUNK; stripe <= PAGE_ELEMS; stripe *= 2) {
        CHECK(strand_of(stripe * 32 * 3, 0, 3).stripe == stripe);
        CHECK(strand_of(stripe * 32 * 3 - 1, 0, 3).stripe == stripe / 2);
    }
}

static void check_groups(const uint64_t *machines, const uint32_t *expected, uint32_t size)
{
    topology t;
    CHECK(topology_init(&t, machines, size));
    uint32_t groups = 0, filled[64] = {0};
    for (uint32_t rank = 0; rank < size; rank++) {
        uint32_t group = expected[rank];
        CHECK(t.group_of[rank] == group);
        CHECK(group_rank(&t, group, filled[group]) == rank);
        CHECK(group_rank(&t, group, filled[group] + group_size(&t, group)) == rank);
        groups += filled[group]++ == 0;
    }
    CHECK(t.groups == groups);
    for (uint32_t group = 0; group < groups; group++)
        CHECK(group_size(&t, group) == filled[group]);
    topology_fini(&t);
}

Test(spreading, ranks_of_a_known_machine_form_a_group)
{
    check_groups((uint64_t[]){9, 0, 4, 9, 0, 4, 9}, (uint32_t[]){0, 1, 2, 0, 3, 2, 0}, 7);
    check_groups(NULL, (uint32_t[]){0, 1, 2}, 3);
}

Test(spreading, a_crowded_machine_has_several_groups)
{
    uint64_t machines[4 * MAX_GROUP_RANKS + 3];
    uint32_t expected[COUNT_OF(machines)];
    for (uint32_t rank = 0; rank < COUNT_OF(machines); rank++) {
        machines[rank] = 1 + rank % 2;
        expected[rank] = rank / (2 * MAX_GROUP_RANKS) * 2 + rank % 2;
    }
    check_groups(machines, expected, COUNT_OF(machines));
}

Test(spreading, hosts_sum_first_if_that_unloads_the_busiest_link)
{
    for (uint32_t n = 1; n <= 12; n++)
        for (uint32_t k = 1; k <= 12; k++)
            CHECK(topology_sums_first(&(topology){.groups = n}, k, 0) == ((2 * n - 1) * k < n * n));
    CHECK(!topology_sums_first(&(topology){.groups = 3}, 1, 1));
    CHECK(topology_sums_first(&(topology){.groups = 4}, 1, 1));
}

Test(spreading, a_group_and_a_spare_server_carry_alike)
{
    for (uint32_t n = 3; n <= 12; n++) {
        for (uint32_t k = 1; k < n; k++) {
            double share = topology_group_share(&(topology){.groups = n}, k);
            double others = k + (n - 1) * share;
            CHECK(fabs(others + (n - 1) * share - n) < 1e-9);
        }
        CHECK(topology_group_share(&(topology){.groups = n}, n) == 0);
    }
}

Test(spreading, portions_tile_a_tensor_by_their_weights)
{
    const portion all[] = {{0, 1}, {1, 0.01}, {2, 2.5}, {3, 0.5}};
    const uint64_t lens[] = {0, 1, 3 * CHUNK, 4 * CHUNK + 1, 8 * CHUNK, 1000 * CHUNK - 7};
    for (uint64_t id = 0; id < COUNT_OF(all); id++) {
        for (const uint64_t *len = lens; len < lens + COUNT_OF(lens); len++) {
            span parts[COUNT_OF(all)];
            size_t count = place_portions(all, COUNT_OF(all), id, *len, parts);
            CHECK(count >= 1 && parts[0].shard == id && (count == 1 || *len > 3 * CHUNK));
            uint64_t at = 0;
            for (const span *p = parts; p < parts + count; at += p++->len) {
                double due = (double)*len * all[p->shard].weight / 4.01;
                CHECK(p->first == at && at % CHUNK == 0 && (p->len > 0 || *len == 0));
                CHECK(*len < 8 * CHUNK || fabs((double)p->len - due) <= 2 * CHUNK);
            }
            CHECK(at == *len);
        }
    }
}
