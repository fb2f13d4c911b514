/* The requests of a rig's clients, each of which must complete exactly once. */
#pragma once

#include "tests/fuzz/rig/rig.h"

/* Lent to a request, and freed the moment that it completes. */
typedef struct loan {
    list link;
    void *data;
    size_t bytes;
} loan;

typedef struct order {
    request core;
    client *client;
    list link; /* among the completed */
    list loans;
    outcome *outcome;
    void (*then)(struct order *o); /* if it succeeds */
    bool reported, released, followed_up;
} order;

void *lend(client *c, size_t bytes); /* zeroed, and added to the client's tensors */
void loans_free(list *loans);

order *order_new(client *c);

/* `made` is how the request's construction went. */
void order_submit(order *o, gkv_status made, const fault *why);

typedef void call_maker(const client *c, uint32_t index, const step *s, op *call);

/* Calls every shard for which `make` names a frame. */
void call_shards(client *c, uint32_t count, call_maker *make, const step *s,
                 void (*then)(order *o));

void client_note_failure(client *c, const fault *why);
