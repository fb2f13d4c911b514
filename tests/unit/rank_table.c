#include "client/cli/run/rank_table.h"
#include "tests/support/support.h"

#include <string.h>

TestSuite(rank_table, .timeout = 20);

static fault err;

static const char *fixture(const char *name)
{
    return scratch_text(SOURCE_DIR "/tests/data/rank-tables/%s.json", name);
}

/* Writes a copy of a fixture with the first `from` replaced. */
static const char *edited(const char *name, const char *from, const char *to)
{
    const char *text = scratch_read(fixture(name), NULL), *at = strstr(text, from);
    cr_assert(at, "%s has no %s", name, from);
    return scratch_write("table.json",
                         scratch_text("%.*s%s%s", (int)(at - text), text, to, at + strlen(from)));
}

static void expect_the_cluster(const char *path)
{
    static const struct {
        const char *address;
        int device;
    } expected[] = {{"127.0.0.2", 6}, {"127.0.0.2", 7}, {"127.0.0.3", 4}};
    rank_table table;
    cr_assert_eq(rank_table_read(&table, path, &err), GKV_OK, "%s", err.message);
    cr_assert(table.size == 3 && table.hosts == 2, "%s", path);
    for (int rank = 0; rank < 3; rank++) {
        int host;
        cr_assert_str_eq(table.ranks[rank].address, expected[rank].address);
        cr_assert_eq(table.ranks[rank].device_id, expected[rank].device);
        cr_assert_eq(rank_table_find_host(&table, expected[rank].address, &host, &err), GKV_OK);
        cr_assert_eq(table.ranks[rank].host_index, host);
    }
    rank_table_fini(&table);
}

Test(rank_table, every_form_describes_the_same_cluster)
{
    static const char *const forms[] = {"v1.0", "v1.2", "groups", "pods"};
    for (size_t i = 0; i < COUNT_OF(forms); i++)
        expect_the_cluster(fixture(forms[i]));
}

Test(rank_table, other_spellings_mean_the_same)
{
    expect_the_cluster(edited("v1.0", "{", "\xef\xbb\xbf\r\n{"));
    expect_the_cluster(edited("v1.0", "\"rank_id\": \"2\"", "\"rank_id\": 2.0"));
    expect_the_cluster(edited("v1.0", "\"rank_id\": \"2\"", "\"rank_id\": \" 02 \""));
    expect_the_cluster(edited("v1.0", "\"status\": \"completed\",", ""));
    expect_the_cluster(edited("v1.2", "\"node-a\"", "17"));
    expect_the_cluster(edited("v1.2", "host_ip", "container_ip"));
    expect_the_cluster(edited("v1.2", "host_ip", "host_nic_ip"));
}

Test(rank_table, a_device_address_is_never_the_hosts)
{
    rank_table table;
    cr_assert_eq(rank_table_read(&table, edited("v1.0", "127.0.0.2", "label"), &err), GKV_OK);
    cr_assert_str_empty(table.ranks[0].address);
    rank_table_fini(&table);
}

Test(rank_table, a_bad_table_is_refused_with_the_cause)
{
    static const char *const rows[][4] = {
        {"v1.0", "completed", "initializing", "not ready: its status is 'initializing'"},
        {"v1.0", "\"1.0\",", "\"1.0\"", "not valid JSON: line 3"},
        {"v1.0", "server_list", "servers", "has neither"},
        {"v1.0", "\"server_count\": \"2\"", "\"server_count\": \"3\"",
         "server_count is 3, but the table lists 2"},
        {"v1.0", "\"rank_id\": \"2\"", "\"rank_id\": \"1\"",
         "server_list[1]: device[0]: rank_id 1 was already given to server '127.0.0.3'"},
        {"v1.0", "\"rank_id\": \"2\"", "\"rank_id\": \"3\"", "rank_id 2 is missing"},
        {"v1.0", "\"rank_id\": \"2\"", "\"rank_id\": \"-1\"", "rank_id is \"-1\", but must be"},
        {"v1.0", "\"rank_id\": \"2\"", "\"rank_id\": 1.5", "rank_id is 1.5, but must be"},
        {"v1.0", ", \"rank_id\": \"2\"", "", "device[0]: rank_id is missing"},
        {"v1.0", "\"7\"", "\"6\"", "has device_id 6 twice"},
        {"v1.0", "127.0.0.3", "127.0.0.2", "server '127.0.0.2' is listed twice"},
        {"v1.0", "server_id", "id", "server_list[0]: server_id is missing"},
        {"groups", "\"instance_count\": \"3\"", "\"instance_count\": \"8\"", "instance_count is 8"},
        {"pods", "\"device_count\": \"3\"", "\"device_count\": \"4\"", "device_count is 4"},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        rank_table table;
        const char *path = edited(rows[i][0], rows[i][1], rows[i][2]);
        cr_assert_eq(rank_table_read(&table, path, &err), GKV_E_DATA, "%s", rows[i][3]);
        CHECK_CONTAINS(err.message, path);
        CHECK_CONTAINS(err.message, rows[i][3]);
        rank_table_fini(&table);
    }
}

Test(rank_table, a_host_is_found_by_pod_or_index_or_else_the_choices_are_listed)
{
    rank_table table;
    int host;
    cr_assert_eq(rank_table_read(&table, fixture("pods"), &err), GKV_OK);
    cr_assert(rank_table_find_host(&table, "train-1", &host, &err) == GKV_OK && host == 1);
    cr_assert(rank_table_find_host(&table, "0", &host, &err) == GKV_OK && host == 0);
    cr_assert_eq(rank_table_find_host(&table, "2", &host, &err), GKV_E_INVALID);
    CHECK_CONTAINS(err.message, "127.0.0.2 with pod train-0, 127.0.0.3 with pod train-1");
    cr_assert_eq(rank_table_find_host(&table, NULL, &host, &err), GKV_E_INVALID);
    CHECK_CONTAINS(err.message, "give --server-id");
    rank_table_fini(&table);

    cr_assert_eq(rank_table_read(&table, edited("pods", "127.0.0.3", "127.0.0.1"), &err), GKV_OK);
    cr_assert(rank_table_find_host(&table, NULL, &host, &err) == GKV_OK && host == 1);
    rank_table_fini(&table);
}
