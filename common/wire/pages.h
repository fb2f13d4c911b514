/* What travels of a publication. To a server each version is an *edition*: a set of pages, known by
 * their ids and digests. Only clients know which tensors they make. */
#pragma once

#include "base/bytes.h"
#include "base/fault.h"
#include "codec/delta.h"
#include "schema/placement.h"

#define FULL_PAGE_BYTES DELTA_MAX_BYTES
#define MOST_PAGE_DELTAS 16 /* that a server keeps of a page */

/* The pages that one frame speaks of have at most this much, so that no frame takes long. */
#define MOST_BATCH_BYTES (16 * MIB)
#define MOST_BATCH_PAGES 4096

/* A larger page is read by a call of its own, which a server answers without a copy. */
#define SMALL_PAGE_BYTES (32 * KIB)

uint64_t publication_id(const char *name);

/* The *home* of a publication commits its versions. It is the first lane of this server. */
static inline uint32_t publication_server(uint64_t id, uint32_t servers)
{
    return row_server(id, servers);
}

static inline bool is_publication_home(uint64_t id, const seat *at)
{
    return at->lane == 0 && at->server == publication_server(id, at->servers);
}

typedef struct edition_info {
    uint64_t serial; /* grows with each try at a version; 0 stands for no edition */
    uint64_t base;   /* the serial of the version before it */
    uint64_t history, version;
    uint64_t time_s; /* of its commit */
    uint64_t tensor_count, tensor_bytes;
    uint64_t manifest_bytes, manifest_digest;
} edition_info;

void put_edition_info(writer *w, const edition_info *info);
edition_info get_edition_info(reader *r);

/* The reply to LOOK. */
typedef struct sighting {
    uint64_t last_serial; /* of any try that the shard knows of */
    edition_info current;
    edition_info sealed; /* whole here, and perhaps committed at the home */
} sighting;

void put_sighting(writer *w, const sighting *s);
gkv_status get_sighting(reader *r, sighting *s, fault *err);

uint64_t page_digest(page_shape s, const void *values); /* never 0, which stands for no page */

typedef enum page_form {
    PAGE_SAME, /* as in the edition before */
    PAGE_DELTA,
    PAGE_WHOLE,
} page_form;

/* A page of a new edition, in a STAGE and on disk. */
typedef struct page_record {
    uint64_t id, digest;
    uint64_t base_digest; /* of the page that a delta applies to */
    page_shape shape;
    page_form form;
    uint32_t len_bytes;
    const uint8_t *data;
} page_record;

#define PAGE_RECORD_BYTES 34

/* These two leave its data to the caller. */
void put_page_record(writer *w, const page_record *page);
gkv_status get_page_record(reader *r, page_record *page, fault *err);

/* What the reply to READ says of a page: the number of deltas that follow, or one of these. */
enum {
    READ_WHOLE = 0x80, /* its values follow */
    READ_ALONE,        /* ask for them by a call of its own */
    READ_LATER,        /* the reply is full */
};

/* The first byte of a LOOK, which also releases the pins and answers the wait of the one before. */
enum {
    LOOK_FOLLOWS = 1 << 0, /* the sender is a follower */
    LOOK_PINS = 1 << 1,    /* the editions of the reply are kept for it */
    LOOK_WAITS = 1 << 2,   /* for a current edition other than the frame's `serial` */
};
