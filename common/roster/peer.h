/* A client, as one shard sees it. */
#pragma once

#include "base/list.h"
#include "base/map.h"
#include "slot/account.h"
#include "wire/endpoint.h"
#include "wire/hello.h"
#include "wire/messages.h"
#include "wire/outbox.h"

typedef struct peer {
    struct shard *shard;
    outbox out;

    identity who;
    grant rights;
    char address[ADDRESS_TEXT_BYTES];
    uint32_t version; /* of the protocol, as both ends have agreed */
    uint64_t timeout_us;
    link_traits traits;

    struct job *job; /* NULL until it joins or enters one */
    seat seat;
    bool observer;
    struct applicant *applicant; /* while it waits for a run */
    struct run *run;             /* NULL unless it is a member of the live run */
    bool seated;                 /* it is or was one, as this rank: */
    uint32_t rank;
    bool dismissed; /* it has been told of a failure, and what it still sends is ignored */

    /* The rest is the shard's. */
    account memory; /* of an observer */
    size_t number;  /* from 1, while its shard is carried */
    uint32_t disk_requests;
    struct subscription *subscription; /* to a publication; may be NULL */
    struct {
        list all;
        map by_part; /* and kind */
    } waiters;
    struct {
        list all, streaming;
        map by_id;
        uint64_t own_bytes;
    } pins;
    struct {
        uint64_t serial; /* 0 unless an observer's write has begun and not ended */
        bool alone;
        list link;
    } write;
    struct {
        list frames;
        uint64_t bytes;
        list link;
        bool closed;  /* its connection ended after them */
        fault ending; /* why, or why it must; GKV_OK if neither */
    } backlog;
} peer;

/* Each finishes `body`, which may be NULL. */
void peer_reply(peer *p, const frame *asked, writer *body);
void peer_refuse(peer *p, const frame *asked, const fault *why);

/* A warning for the client's log. */
void peer_notice(peer *p, const char *format, ...) PRINTF_LIKE(2, 3);

/* Drops what waits to be sent, and tells the client that it has no run any more. */
void peer_dismiss(peer *p, const fault *why);
