/* Redis as a store of rows, a key for each, on the ids of `gradkv bench --workload embedding`.
 *
 *     redis PORT ROWS DIM BATCH STEPS SKEW...
 *
 * It stores the rows, and prints a line of JSON for each skew and way of reading a batch. As
 * gradkv does, it asks for a repeated id once and copies the row to all its places. */
#include "client/cli/bench/skew.h"
#include "tests/bench/trial.h"
#include "wire/rows.h"

#include <hiredis/hiredis.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Of an MGET. With several in a batch, the client parses one while the server answers the next. */
#define MOST_KEYS 256

typedef struct client {
    redisContext *redis;
    pool *pool;
    size_t rows, dim, batch;
    uint64_t *ids;
    float *out;
} client;

static redisReply *next_reply(const client *c, int type)
{
    redisReply *reply;
    if (redisGetReply(c->redis, (void **)&reply) != REDIS_OK)
        die("%s", c->redis->errstr);
    if (reply->type != type)
        die("an unexpected reply: %s", reply->str ? reply->str : "");
    return reply;
}

static void fill_row(const client *c, uint64_t id, float *out)
{
    random_uniform(0, id, 1, out, c->dim);
}

static void store_all(const client *c)
{
    for (size_t first = 0; first < c->rows; first += c->batch) {
        size_t count = min_u64(c->batch, c->rows - first);
        for (size_t i = 0; i < count; i++) {
            uint64_t id = skew_id(first + i);
            fill_row(c, id, c->out);
            redisAppendCommand(c->redis, "SET %b %b", &id, sizeof id, c->out,
                               c->dim * sizeof(float));
        }
        for (size_t i = 0; i < count; i++)
            freeReplyObject(next_reply(c, REDIS_REPLY_STATUS));
    }
}

static void ask(const client *c, const uint32_t *positions, size_t count, bool many)
{
    const char *words[1 + MOST_KEYS] = {many ? "MGET" : "GET"};
    size_t lens[1 + MOST_KEYS] = {strlen(words[0])};
    for (size_t i = 0; i < count; i++) {
        words[1 + i] = (const char *)&c->ids[positions[i]];
        lens[1 + i] = sizeof *c->ids;
    }
    redisAppendCommandArgv(c->redis, (int)(1 + count), words, lens);
}

static void take(const client *c, const redisReply *row, const id_groups *groups, uint32_t at)
{
    if (row->type != REDIS_REPLY_STRING || row->len != c->dim * sizeof(float))
        die("a row is missing");
    do
        memcpy(c->out + at * c->dim, row->str, row->len);
    while ((at = groups->next[at]));
}

static void pull(const client *c, bool many)
{
    id_groups groups;
    if (!id_groups_init(&groups, c->pool, c->batch))
        die("out of memory");
    id_groups_add(&groups, c->ids, c->batch + 1);
    size_t stride = many ? MOST_KEYS : 1;
    for (size_t i = 0; i < groups.count; i += stride) {
        ask(c, groups.first + i, min_u64(stride, groups.count - i), many);
        if ((i + stride) % MOST_KEYS == 0) /* so that the server need not wait for the last */
            redisBufferWrite(c->redis, NULL);
    }
    for (size_t i = 0; i < groups.count; i += stride) {
        redisReply *reply = next_reply(c, many ? REDIS_REPLY_ARRAY : REDIS_REPLY_STRING);
        for (size_t j = 0; j < (many ? reply->elements : 1); j++)
            take(c, many ? reply->element[j] : reply, &groups, groups.first[i + j]);
        freeReplyObject(reply);
    }
    id_groups_fini(&groups);
}

static double time_pulls(const client *c, size_t steps, double skew, bool many, uint64_t *state)
{
    double *times_us = must_alloc(steps, sizeof *times_us);
    float *expected = must_alloc(c->dim, sizeof *expected);
    for (size_t step = 0; step < steps; step++) {
        skew_draw(c->rows, skew, state, c->ids, c->batch);
        double start_us = precise_now_us();
        pull(c, many);
        times_us[step] = precise_now_us() - start_us;
        for (size_t i = 0; i < c->batch; i++) {
            fill_row(c, c->ids[i], expected);
            if (memcmp(expected, c->out + i * c->dim, c->dim * sizeof *expected) != 0)
                die("a wrong row");
        }
    }
    double median_us = median(times_us, steps);
    free(expected);
    free(times_us);
    return median_us;
}

int main(int argc, char **argv)
{
    if (argc < 7)
        die("usage: redis PORT ROWS DIM BATCH STEPS SKEW...");
    client c = {redisConnect("127.0.0.1", (int)must_parse(argv[1])), pool_new(),
                must_parse(argv[2]), must_parse(argv[3]), must_parse(argv[4])};
    if (!c.redis || !c.pool || c.redis->err)
        die("%s", c.redis ? c.redis->errstr : "out of memory");
    c.redis->reader->maxbuf = 0; /* it keeps its buffer between batches */
    c.ids = must_alloc(c.batch, sizeof *c.ids);
    c.out = must_alloc(c.batch * c.dim, sizeof *c.out);
    store_all(&c);
    uint64_t state = 0;
    for (int i = 6; i < argc; i++) {
        double skew = strtod(argv[i], NULL);
        for (int many = 0; many < 2; many++)
            printf("{\"command\": \"%s\", \"skew\": %g, \"p50_us\": %.1f}\n", many ? "MGET" : "GET",
                   skew, time_pulls(&c, must_parse(argv[5]), skew, many, &state));
    }
    free(c.out);
    free(c.ids);
    pool_free(c.pool);
    redisFree(c.redis);
    return 0;
}
