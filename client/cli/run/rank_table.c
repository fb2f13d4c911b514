#include "client/cli/run/rank_table.h"

#include "base/text.h"
#include "client/cli/support/json_file.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <inttypes.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#define inconsistent(err, ...) fault_set(err, GKV_E_DATA, __VA_ARGS__)

static const char *text_member(const json_t *object, const char *name)
{
    const char *text = json_string_value(json_object_get(object, name));
    return text ? text : "";
}

static gkv_status read_list(const json_t *object, const char *name, json_t **list, fault *err)
{
    *list = json_object_get(object, name);
    if (!json_is_array(*list))
        return inconsistent(err, *list ? "%s is not a list" : "%s is missing", name);
    return GKV_OK;
}

/* Counts are optional, but one that is wrong shows that the table was cut short or badly merged. */
static gkv_status check_count(const json_t *object, const char *name, size_t listed, fault *err)
{
    int64_t stated;
    if (!json_object_get(object, name))
        return GKV_OK;
    TRY(json_read_count(object, name, INT32_MAX, &stated, err));
    if ((size_t)stated != listed)
        return inconsistent(err, "%s is %" PRId64 ", but the table lists %zu", name, stated,
                            listed);
    return GKV_OK;
}

static bool is_address(const char *text)
{
    struct in6_addr parsed;
    return strcmp(text, "0.0.0.0") != 0 &&
           (inet_pton(AF_INET, text, &parsed) == 1 || inet_pton(AF_INET6, text, &parsed) == 1);
}

static gkv_status read_host(json_t *host, placement *out, fault *err)
{
    json_t *id = json_object_get(host, "server_id");
    if (json_is_integer(id))
        json_object_set_new(host, "server_id",
                            json_sprintf("%" JSON_INTEGER_FORMAT, json_integer_value(id)));
    *out = (placement){text_member(host, "server_id"), text_member(host, "pod_name"), ""};
    if (!*out->server_id)
        return inconsistent(err, "server_id is missing");

    /* Never device_ip, which is the accelerator's own port. */
    static const char *const members[] = {"container_ip", "host_ip", "host_nic_ip", "server_id"};
    for (size_t i = 0; i < COUNT_OF(members) && !*out->address; i++)
        if (is_address(text_member(host, members[i])))
            out->address = text_member(host, members[i]);
    return GKV_OK;
}

static gkv_status place(rank_table *table, int64_t rank, placement where, fault *err)
{
    if (rank >= GKV_MAX_RANKS)
        return inconsistent(err, "a run has at most %d ranks", GKV_MAX_RANKS);
    if (table->ranks[rank].server_id)
        return inconsistent(err, "rank_id %" PRId64 " was already given to server '%s'", rank,
                            table->ranks[rank].server_id);
    where.host_index = table->hosts;
    for (const placement *other = table->ranks; other < table->ranks + GKV_MAX_RANKS; other++) {
        if (!other->server_id || strcmp(other->server_id, where.server_id) != 0 ||
            strcmp(other->pod, where.pod) != 0)
            continue;
        if (other->device_id == where.device_id)
            return inconsistent(err, "server '%s' has device_id %" PRId64 " twice", where.server_id,
                                where.device_id);
        where.host_index = other->host_index;
    }
    table->hosts += where.host_index == table->hosts;
    table->ranks[rank] = where;
    table->size++;
    return GKV_OK;
}

/* A device has a rank_id of its own. In the older form it may count on from its instance's instead,
 * and in the pod variant from the start of the file. */
static gkv_status read_device(rank_table *table, const json_t *device, placement where,
                              int64_t implied_rank, fault *err)
{
    int64_t rank = implied_rank;
    TRY(json_read_count(device, "device_id", INT32_MAX, &where.device_id, err));
    if (implied_rank < 0 || json_object_get(device, "rank_id"))
        TRY(json_read_count(device, "rank_id", GKV_MAX_RANKS - 1, &rank, err));
    return place(table, rank, where, err);
}

static gkv_status read_devices(rank_table *table, json_t *host, const char *list_name,
                               int64_t first_rank, fault *err)
{
    placement where;
    json_t *devices;
    TRY(read_host(host, &where, err));
    TRY(read_list(host, list_name, &devices, err));
    if (json_array_size(devices) == 0)
        return inconsistent(err, "server '%s' has no devices", where.server_id);
    for (size_t i = 0; i < json_array_size(devices); i++)
        if (read_device(table, json_array_get(devices, i), where,
                        first_rank < 0 ? -1 : first_rank + (int64_t)i, err) != GKV_OK)
            return fault_prefix(err, "%s[%zu]", list_name, i);
    return GKV_OK;
}

typedef gkv_status item_reader(rank_table *table, json_t *item, fault *err);

static gkv_status read_each(rank_table *table, const json_t *object, const char *list_name,
                            const char *count_name, item_reader *read_item, fault *err)
{
    json_t *items;
    TRY(read_list(object, list_name, &items, err));
    for (size_t i = 0; i < json_array_size(items); i++)
        if (read_item(table, json_array_get(items, i), err) != GKV_OK)
            return fault_prefix(err, "%s[%zu]", list_name, i);
    return check_count(object, count_name, json_array_size(items), err);
}

static gkv_status read_server(rank_table *table, json_t *server, fault *err)
{
    int hosts = table->hosts;
    TRY(read_devices(table, server, "device", -1, err));
    if (table->hosts == hosts)
        return inconsistent(err, "server '%s' is listed twice", text_member(server, "server_id"));
    return GKV_OK;
}

static gkv_status read_instance(rank_table *table, json_t *instance, fault *err)
{
    int64_t first_rank = table->size;
    if (json_object_get(instance, "rank_id"))
        TRY(json_read_count(instance, "rank_id", GKV_MAX_RANKS - 1, &first_rank, err));
    return read_devices(table, instance, "devices", first_rank, err);
}

static gkv_status read_group(rank_table *table, json_t *group, fault *err)
{
    int before = table->size;
    TRY(read_each(table, group, "instance_list", "instance_count", read_instance, err));
    return check_count(group, "device_count", (size_t)(table->size - before), err);
}

static gkv_status read_document(rank_table *table, fault *err)
{
    const json_t *root = table->document;
    const char *status = text_member(root, "status");
    if (*status && strcasecmp(status, "completed") != 0)
        return inconsistent(err, "the table is not ready: its status is '%s', and not 'completed'",
                            status);
    if (json_object_get(root, "server_list"))
        TRY(read_each(table, root, "server_list", "server_count", read_server, err));
    else if (json_object_get(root, "group_list"))
        TRY(read_each(table, root, "group_list", "group_count", read_group, err));
    else
        return inconsistent(err,
                            "a rank table has a server_list or a group_list; this has neither");

    if (table->size == 0)
        return inconsistent(err, "the table lists no ranks");
    for (int rank = 0; rank < table->size; rank++) {
        const char *server = table->ranks[rank].server_id;
        if (!server)
            return inconsistent(err, "rank_id %d is missing: %d devices need ranks 0 to %d", rank,
                                table->size, table->size - 1);
        table->hash = XXH64(server, strlen(server), table->hash);
    }
    return GKV_OK;
}

gkv_status rank_table_read(rank_table *table, const char *path, fault *err)
{
    *table = (rank_table){.ranks = calloc(GKV_MAX_RANKS, sizeof *table->ranks)};
    if (!table->ranks)
        return fault_no_memory(err);
    TRY(json_file_read(path, &table->document, err));
    return read_document(table, err) == GKV_OK ? GKV_OK : fault_prefix(err, "%s", path);
}

void rank_table_fini(rank_table *table)
{
    json_decref(table->document);
    free(table->ranks);
}

enum { NO_HOST = -1, SEVERAL_HOSTS = -2 };

static int host_called(const rank_table *table, const char *name)
{
    int found = NO_HOST;
    for (const placement *p = table->ranks; *name && p < table->ranks + table->size; p++)
        if (!strcmp(p->server_id, name) || !strcmp(p->pod, name) || !strcmp(p->address, name))
            found = found == NO_HOST || found == p->host_index ? p->host_index : SEVERAL_HOSTS;
    return found;
}

static int this_host(const rank_table *table)
{
    char name[NI_MAXHOST] = "";
    gethostname(name, sizeof name - 1);
    int found = table->hosts == 1 ? 0 : host_called(table, name);
    struct ifaddrs *interfaces;
    if (found != NO_HOST || getifaddrs(&interfaces) != 0)
        return found;
    for (const struct ifaddrs *i = interfaces; i && found == NO_HOST; i = i->ifa_next)
        if (i->ifa_addr && getnameinfo(i->ifa_addr, sizeof(struct sockaddr_in6), name, sizeof name,
                                       NULL, 0, NI_NUMERICHOST) == 0)
            found = host_called(table, name);
    freeifaddrs(interfaces);
    return found;
}

gkv_status rank_table_find_host(const rank_table *table, const char *id, int *host_index,
                                fault *err)
{
    *host_index = id ? host_called(table, id) : this_host(table);
    if (id && *host_index == NO_HOST && !id[strspn(id, "0123456789")] &&
        strtoull(id, NULL, 10) < (unsigned)table->hosts)
        *host_index = (int)strtol(id, NULL, 10);
    if (*host_index >= 0)
        return GKV_OK;

    char all[512] = "";
    for (int host = 0; host < table->hosts; host++) {
        const placement *p = table->ranks;
        while (p->host_index != host)
            p++;
        text_append(all, sizeof all, "%s%s%s%s", host ? ", " : "", p->server_id,
                    *p->pod ? " with pod " : "", p->pod);
    }
    if (!id)
        return fault_set(err, GKV_E_INVALID,
                         "cannot tell which server this is: give --server-id. The table has %s",
                         all);
    return fault_set(err, GKV_E_INVALID, "--server-id %s names %s. The table has %s", id,
                     *host_index == NO_HOST ? "no server" : "several pods", all);
}
