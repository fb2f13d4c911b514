#include "schema/slot_map.h"

#include "base/hash.h"
#include "base/text.h"

#define MAP_FORMAT 1

uint8_t slot_map_find(const slot_map *m, const char *server)
{
    for (uint32_t i = 0; i < m->server_count; i++)
        if (strcmp(m->servers[i].name, server) == 0)
            return (uint8_t)i;
    return NO_SERVER;
}

static bool stays(const slot_map *m, uint32_t server)
{
    return server < m->server_count && !m->servers[server].leaving;
}

static uint32_t count_staying(const slot_map *m)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < m->server_count; i++)
        count += stays(m, i);
    return count;
}

/* ---- Balance ---- */

static uint8_t *wish(map_slot *s, bool backup)
{
    return backup ? &s->wanted_backup : &s->wanted_primary;
}

/* Ties go round, so that one server's slots have their backups on all the others. */
static uint8_t least_loaded(const slot_map *m, const uint32_t *loads, uint32_t first,
                            uint8_t except)
{
    uint8_t best = NO_SERVER;
    for (uint32_t n = 0; n < m->server_count; n++) {
        uint8_t server = (uint8_t)((first + n) % m->server_count);
        if (stays(m, server) && server != except &&
            (best == NO_SERVER || loads[server] < loads[best]))
            best = server;
    }
    return best;
}

static void balance_role(slot_map *m, bool backup)
{
    uint32_t loads[MOST_MAP_SERVERS] = {0}, staying = count_staying(m);
    uint32_t even = m->slot_count / staying, extra = m->slot_count % staying;
    for (map_slot *s = m->slots; s < m->slots + m->slot_count; s++) {
        uint8_t *server = wish(s, backup);
        bool fits = stays(m, *server) && !(backup && *server == s->wanted_primary) &&
                    loads[*server] < even + (extra > 0);
        if (fits)
            extra -= loads[*server]++ == even;
        else
            *server = NO_SERVER;
    }
    for (uint32_t i = 0; i < m->slot_count; i++) {
        map_slot *s = &m->slots[i];
        if (*wish(s, backup) != NO_SERVER)
            continue;
        uint32_t first = backup ? s->wanted_primary + 1 + i / staying % (staying - 1) : i;
        *wish(s, backup) = least_loaded(m, loads, first, backup ? s->wanted_primary : NO_SERVER);
        loads[*wish(s, backup)]++;
    }
}

static void balance(slot_map *m)
{
    balance_role(m, false);
    if (m->replicas > 1)
        balance_role(m, true);
}

static uint64_t new_copy_id(const slot_map *m, uint32_t slot)
{
    return hash_u64(slot, hash_u64(m->epoch, m->birth));
}

gkv_status slot_map_deal(slot_map *m, uint32_t slots, fault *err)
{
    if (m->replicas < 1 || m->replicas > 2 || m->server_count < m->replicas)
        return fault_set(err, GKV_E_INVALID, "replicas=%u needs as many servers, and there %s %u",
                         m->replicas, m->server_count == 1 ? "is" : "are", m->server_count);
    if (slots < m->server_count || slots > MOST_MAP_SLOTS)
        return fault_set(err, GKV_E_INVALID,
                         "slots=%u: there must be one for each of the %u servers, and at most %d",
                         slots, m->server_count, MOST_MAP_SLOTS);
    m->slot_count = slots;
    m->first_servers = (uint8_t)m->server_count;
    for (uint32_t i = 0; i < slots; i++)
        m->slots[i] = (map_slot){
            .backup.server = NO_SERVER, .wanted_primary = NO_SERVER, .wanted_backup = NO_SERVER};
    balance(m);
    for (uint32_t i = 0; i < slots; i++)
        m->slots[i].primary = (slot_holder){m->slots[i].wanted_primary, new_copy_id(m, i)};
    return GKV_OK;
}

/* ---- Servers that come and go ---- */

static gkv_status append_server(slot_map *m, const char *server, fault *err)
{
    size_t bytes = strlen(server);
    for (uint32_t i = 0; i < m->server_count; i++)
        bytes += strlen(m->servers[i].name);
    if (m->server_count == MOST_MAP_SERVERS || bytes > MOST_SERVER_NAMES_BYTES)
        return fault_set(
            err, GKV_E_INVALID,
            "a job with a map has at most %d servers, whose addresses have %d bytes in "
            "all",
            MOST_MAP_SERVERS, MOST_SERVER_NAMES_BYTES);
    m->servers[m->server_count] = (map_server){0};
    text_copy(m->servers[m->server_count++].name, SERVER_NAME_BYTES, server);
    return GKV_OK;
}

gkv_status slot_map_add(slot_map *m, const char *server, fault *err)
{
    uint8_t index = slot_map_find(m, server);
    if (stays(m, index))
        return GKV_OK;
    if (m->slot_count > 0 && count_staying(m) >= m->slot_count)
        return fault_set(
            err, GKV_E_UNSUPPORTED,
            "its %u slots are on as many servers, so it has none to spare: " REMAKE_ADVICE
            "more slots and its replicas",
            m->slot_count);
    if (index == NO_SERVER)
        TRY(append_server(m, server, err));
    else
        m->servers[index].leaving = false;
    if (m->slot_count > 0)
        balance(m);
    return GKV_OK;
}

gkv_status slot_map_remove(slot_map *m, const char *server, fault *err)
{
    uint8_t index = slot_map_find(m, server);
    if (index == NO_SERVER)
        return fault_set(err, GKV_E_NOT_FOUND, "%s is not one of its servers", server);
    if (stays(m, index) && count_staying(m) <= m->replicas)
        return fault_set(err, GKV_E_INVALID, "it needs %u server%s: add another first", m->replicas,
                         m->replicas == 1 ? "" : "s");
    m->servers[index].leaving = true;
    balance(m);
    return GKV_OK;
}

/* A backup that is not lost takes over by itself. */
void slot_map_write_off(slot_map *m, const char *server)
{
    uint8_t gone = slot_map_find(m, server);
    for (uint32_t i = 0; i < m->slot_count; i++) {
        map_slot *s = &m->slots[i];
        if (s->backup.server == gone)
            s->backup_state = BACKUP_OUTDATED;
        if (s->primary.server != gone || slot_has_backup(s))
            continue;
        bool is_new = s->backup.server == NO_SERVER;
        s->primary = is_new ? (slot_holder){s->wanted_primary, new_copy_id(m, i)} : s->backup;
        s->backup = (slot_holder){NO_SERVER};
        s->backup_state = BACKUP_LIVE;
        s->has_files = false;
    }
}

static bool holds_any(const slot_map *m, uint32_t server)
{
    for (const map_slot *s = m->slots; s < m->slots + m->slot_count; s++)
        if (s->primary.server == server || s->backup.server == server)
            return true;
    return false;
}

void slot_map_tidy(slot_map *m)
{
    for (uint32_t gone = m->server_count; gone-- > 0;) {
        if (stays(m, gone) || holds_any(m, gone))
            continue;
        memmove(&m->servers[gone], &m->servers[gone + 1],
                (--m->server_count - gone) * sizeof *m->servers);
        for (map_slot *s = m->slots; s < m->slots + m->slot_count; s++) {
            uint8_t *all[] = {&s->primary.server, &s->backup.server, &s->wanted_primary,
                              &s->wanted_backup};
            for (size_t i = 0; i < COUNT_OF(all); i++)
                *all[i] -= *all[i] != NO_SERVER && *all[i] > gone;
        }
    }
}

/* ---- Bytes ---- */

/* A slot's four servers have 7 bits each, in which NO_SERVER is all ones. Above them are two bits
 * for the state of its backup, and one for `has_files`. */
enum { SERVER_BITS = 7, SERVER_MASK = (1 << SERVER_BITS) - 1 };

static uint32_t pack_slot(const map_slot *s)
{
    uint8_t all[] = {s->primary.server, s->backup.server, s->wanted_primary, s->wanted_backup};
    uint32_t word = s->backup_state | (uint32_t)s->has_files << 2;
    for (size_t i = COUNT_OF(all); i-- > 0;)
        word = word << SERVER_BITS | (all[i] & SERVER_MASK);
    return word;
}

static bool unpack_slot(uint32_t word, uint32_t server_count, map_slot *s)
{
    uint8_t *all[] = {&s->primary.server, &s->backup.server, &s->wanted_primary, &s->wanted_backup};
    bool sound = true;
    for (size_t i = 0; i < COUNT_OF(all); i++, word >>= SERVER_BITS) {
        bool is_none = i % 2 == 1 && (word & SERVER_MASK) == SERVER_MASK;
        *all[i] = is_none ? NO_SERVER : word & SERVER_MASK;
        sound &= is_none || *all[i] < server_count;
    }
    s->backup_state = word & 3;
    s->has_files = word >> 2 & 1;
    return sound && s->backup_state <= BACKUP_OUTDATED;
}

void put_slot_map(writer *w, const slot_map *m, bool with_copies)
{
    put_u8(w, MAP_FORMAT);
    put_u64(w, m->birth);
    put_u64(w, m->epoch);
    put_u8(w, m->dropped);
    put_u8(w, m->replicas);
    put_u8(w, m->first_servers);
    put_u8(w, (uint8_t)m->server_count);
    put_u16(w, (uint16_t)m->slot_count);
    put_u8(w, with_copies);
    for (const map_server *s = m->servers; s < m->servers + m->server_count; s++) {
        put_text(w, s->name);
        put_u8(w, s->leaving);
    }
    for (const map_slot *s = m->slots; s < m->slots + m->slot_count; s++) {
        put_u32(w, pack_slot(s));
        if (with_copies) {
            put_u64(w, s->primary.copy);
            put_u64(w, s->backup.copy);
        }
    }
}

gkv_status get_slot_map(reader *r, slot_map *m, fault *err)
{
    uint8_t format = get_u8(r);
    if (format != MAP_FORMAT)
        return fault_set(err, GKV_E_UNSUPPORTED, "its map has format %u, and gradkv %s reads %d",
                         format, GKV_VERSION, MAP_FORMAT);
    m->birth = get_u64(r);
    m->epoch = get_u64(r);
    m->dropped = get_u8(r);
    m->replicas = get_u8(r);
    m->first_servers = get_u8(r);
    m->server_count = get_u8(r);
    m->slot_count = get_u16(r);
    bool with_copies = get_u8(r);
    r->failed |= m->server_count > MOST_MAP_SERVERS || m->slot_count > MOST_MAP_SLOTS ||
                 m->slot_count == 0 || m->replicas == 0 || m->first_servers == 0;
    for (uint32_t i = 0; i < m->server_count && !r->failed; i++) {
        text_copy(m->servers[i].name, SERVER_NAME_BYTES, get_text(r, SERVER_NAME_BYTES - 1));
        m->servers[i].leaving = get_u8(r);
    }
    for (uint32_t i = 0; i < m->slot_count && !r->failed; i++) {
        bool sound = unpack_slot(get_u32(r), m->server_count, &m->slots[i]);
        m->slots[i].primary.copy = with_copies ? get_u64(r) : 0;
        m->slots[i].backup.copy = with_copies ? get_u64(r) : 0;
        r->failed |= !sound;
    }
    if (r->failed || count_staying(m) < m->replicas)
        return fault_set(err, GKV_E_PROTOCOL, "its map is malformed");
    return GKV_OK;
}
