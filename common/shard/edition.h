/* An edition: one shard's pages of one version of a publication.
 *
 * Editions share the pages that did not change, but each pays for all of its own, so that any can
 * go first. One that only readers still have is *retired*. It borrows its memory, and is emptied if
 * a job needs that. */
#pragma once

#include "base/list.h"
#include "base/map.h"
#include "slot/account.h"
#include "wire/pages.h"
#include "wire/payload.h"

/* What the editions of one job have in common. */
typedef struct press {
    scratch *tools;
    delta_coder **coder; /* the shard's, which is made when it is first needed */
    account memory;
    list retired;
} press;

typedef struct page_delta {
    uint64_t base_digest;
    slice bytes;
} page_delta;

/* A page as one edition made it. It never changes. */
typedef struct revision {
    uint64_t id, digest;
    uint64_t serial; /* of that edition */
    page_shape shape;
    slice values;
    uint32_t refs;
    uint32_t delta_count;
    page_delta deltas[]; /* each leads to the base of the next, and the last to `values` */
} revision;

typedef struct edition {
    press *press;
    edition_info info;
    map pages; /* revisions by id */
    uint64_t memory_bytes;
    uint64_t page_bytes, changed_bytes; /* the latter as they were made: deltas or whole pages */
    size_t holds, pins;
    bool revoked;
    list link; /* among the retired */
} edition;

/* With one hold. NULL when out of memory. */
edition *edition_new(press *p, const edition_info *info);

/* A hold keeps it whole, and a pin only while there is room. The releases accept NULL. */
edition *edition_hold(edition *e);
void edition_release(edition *e);
edition *edition_pin(edition *e); /* accepts NULL too */
void edition_unpin(edition *e);

/* Adds a page. `*missed` says that it refers to one that `base`, which may be NULL, does not have.
 */
gkv_status edition_add(edition *e, const edition *base, const page_record *page, bool *missed,
                       fault *err);

/* The page as it would be sent to one who has the edition before, or with `whole` to anyone. */
page_record edition_record(const edition *e, const revision *page, bool whole);

/* Revokes retired editions whose memory a job has come to need. */
void press_give_way(press *p);

struct carrier;

/* At the receiver, gives it with one hold. Pages are no longer shared there. Accepts NULL. */
edition *edition_carry(struct carrier *c, press *p, edition *e);
