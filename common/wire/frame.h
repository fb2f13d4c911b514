/* Frames: a fixed header and a payload. docs/dev/protocol.md describes each type's fields. */
#pragma once

#include "base/bytes.h"
#include "base/fault.h"
#include "schema/placement.h"

#define FRAME_HEADER_BYTES 72
#define FRAME_MAX_PAYLOAD_BYTES MIB

/* These numbers go on the wire. */
typedef enum frame_type {
    /* Either way. */
    FRAME_PING = 1,
    FRAME_FAIL = 2,

    /* To a shard, about one key. The shard answers each operation once. */
    FRAME_DECLARE = 8,
    FRAME_CREATE = 9,
    FRAME_COMMIT = 10,
    FRAME_DELETE = 11,
    FRAME_CONFIGURE = 12,
    FRAME_SET = 13,
    FRAME_OPEN = 14,
    FRAME_PUSH = 15,
    FRAME_PULL = 16,
    FRAME_FETCH = 17,
    FRAME_UNPIN = 18,
    FRAME_BUNDLE = 19,
    FRAME_CLIP = 20,
    FRAME_PUSH_ROWS = 24,
    FRAME_PULL_ROWS = 25,
    FRAME_SET_ROWS = 26,
    FRAME_DELETE_ROWS = 27,
    FRAME_SCAN = 28,
    FRAME_CHANGES = 29,

    /* To a shard, about a run or a job. */
    FRAME_JOIN = 32,
    FRAME_ENTER = 33,
    FRAME_DRAIN = 34,
    FRAME_LEAVE = 35,
    FRAME_ESTABLISH = 36,
    FRAME_MEND = 37,
    FRAME_WHY = 38,
    FRAME_LIST = 39,
    FRAME_SUMMARIZE = 40,
    FRAME_JOBS = 41,
    FRAME_DROP = 42,
    FRAME_EVICT = 43,
    FRAME_REPORT = 44,
    FRAME_BEGIN_WRITE = 45,
    FRAME_CONFIRM = 46,
    FRAME_DESCRIBE = 47,

    /* To a relay. */
    FRAME_OFFER = 48,
    FRAME_SHARE = 49,
    FRAME_EXCUSE = 50,
    FRAME_GOODBYE = 51,

    /* To a shard, about checkpoints. */
    FRAME_CUT = 56,
    FRAME_AWAIT = 57,
    FRAME_CATALOG = 58,
    FRAME_VERIFY = 59,
    FRAME_LOAD = 60,
    FRAME_INSTALL = 61,
    FRAME_PRUNE = 62,

    /* From a shard. */
    FRAME_REPLY = 64,
    FRAME_REFUSAL = 65,
    FRAME_RESULT = 66,
    FRAME_SKIPPED = 67,
    FRAME_RECEIPT = 68,
    FRAME_NOTICE = 69,
    FRAME_RETURN = 70, /* or from a relay */
    FRAME_SQUARES = 71,

    /* To a shard, about publications. */
    FRAME_LOOK = 72,
    FRAME_DRAFT = 73,
    FRAME_STAGE = 74,
    FRAME_SEAL = 75,
    FRAME_PROMOTE = 76,
    FRAME_READ = 77,
    FRAME_PUBLICATIONS = 78,
    FRAME_UNPUBLISH = 79,

    /* Between a client and a slot that can move. All other frames are counted. */
    FRAME_ACK = 80,
    FRAME_RESUME = 81,
    FRAME_FILL = 82,

    /* Between a primary and its backup. */
    FRAME_BLOB = 88,
    FRAME_SEED = 89,
    FRAME_LOG = 90,
    FRAME_FILE = 91,
    FRAME_PROGRESS = 92,

    FRAME_TYPE_LIMIT,
} frame_type;

enum {
    FLAG_FIRST = 1 << 0,      /* set, push, rows: the first frame for this part */
    FLAG_LAST = 1 << 1,       /* result, rows: the last one */
    FLAG_ZSTD = 1 << 2,       /* the payload is compressed, on top of its codec */
    FLAG_RECEIPT = 1 << 3,    /* set, push: send a receipt on arrival */
    FLAG_EMPTY = 1 << 4,      /* push: contributes nothing, and stands for the whole part */
    FLAG_SKIP = 1 << 5,       /* push: the round must change nothing */
    FLAG_WANT = 1 << 6,       /* push: send the result's values */
    FLAG_BASE = 1 << 7,       /* push, pull: the sender holds the values of `version` */
    FLAG_DELTA = 1 << 8,      /* result: the change since then */
    FLAG_OVERFLOW = 1 << 9,   /* result: some elements kept their old state */
    FLAG_TORN = 1 << 10,      /* result: a failed run left this part in mid-round */
    FLAG_NOT_YET = 1 << 11,   /* result: patience ran out before the version came */
    FLAG_HOME = 1 << 12,      /* open: this is the collective's first part */
    FLAG_LOOKUP = 1 << 13,    /* declare: only describe the key */
    FLAG_CLAIM = 1 << 14,     /* declare: create it if it is missing, else describe it */
    FLAG_NEW = 1 << 15,       /* reply to declare: the sender is to create the key */
    FLAG_ADOPT = 1 << 16,     /* that reply, create: keep the values, and take these options */
    FLAG_EVERYONE = 1 << 17,  /* fail: end the run even under on_loss=continue */
    FLAG_ALL_PARTS = 1 << 18, /* list: not only those at home */
    FLAG_FAILED = 1 << 19,    /* result: the job's last run failed, and there is no live one */
    FLAG_ORPHAN = 1 << 20,    /* result: a broadcast or gather lacks some of its bytes */
    FLAG_UNSIGNED = 1 << 21,  /* fail: the receiver puts the sender's name before the message */
    FLAG_EXCLUSIVE = 1 << 22, /* begin write: nobody else is to write meanwhile */
    FLAG_KEEP = 1 << 23,      /* drop: the job stays, as incomplete; load: unused keys will stay */
    FLAG_PIN = 1 << 24,       /* pull: keep the answer until it is fetched; result: it is kept */
    FLAG_FRESH = 1 << 25,     /* result: it was set by the run or write that has yet to end well */
    FLAG_RELAYED = 1 << 26,   /* push: the round is to wait for `bundles`; open: from a relay */
    FLAG_CARRIED = 1 << 27,   /* push: its values come in those, and it stands for the whole part */
    FLAG_IN_PLACE = 1 << 28,  /* push, within a process: the sum may be made in its values */
    FLAG_CLIP = 1 << 29,      /* push: tell the sum of squares, and update only after a CLIP */
    FLAG_UNUSED = 1 << 30,    /* push of rows: though it is empty, its weight counts in a mean */
};

typedef struct frame {
    uint8_t type;
    uint8_t dtype;
    uint8_t codec;
    uint8_t epoch; /* counts the run's drains */
    uint32_t len_bytes;
    uint32_t flags;
    uint32_t len_elems;
    uint64_t key;
    union {
        uint64_t offset;    /* in elements, within the key */
        uint64_t id_count;  /* of a frame of rows */
        uint64_t pin;       /* of a FETCH or UNPIN, and of the result that names it */
        uint64_t steps;     /* of a MEND */
        uint64_t job_birth; /* of an ESTABLISH */
    };
    union {
        uint64_t version;
        uint64_t ticket; /* of a CREATE, and of the reply that asks for it */
        uint64_t serial; /* of an edition of a publication */
        uint64_t count;  /* of a session's frames */
    };
    union {
        uint64_t batch;         /* which keys were written together, and by which write */
        uint64_t least_version; /* of a PULL_ROWS */
        uint64_t held_version;  /* of one with FLAG_BASE */
    };
    union {
        double weight;
        double patience_us; /* of a PULL_ROWS */
        double divisor;     /* of a CLIP */
    };
    union {
        uint32_t round;
        uint32_t array;  /* of a set or pull: a gkv_array */
        uint32_t bundle; /* of a BUNDLE: bundle_pair() of its number, and of how many strands there
                            are */
    };
    uint32_t birth; /* tells a key from an earlier one of the same name */
    union {
        uint32_t call;    /* echoed by the answer; 0 in frames about a key */
        uint32_t leg;     /* its sender's number for a strand, which a RETURN echoes */
        uint32_t bundles; /* of a relayed PUSH: bundle_pair() of the first, and of how many */
    };
    int32_t priority;
} frame;

/* Of a key that has not been written since it was created or mended. */
#define BATCH_UNWRITTEN 1

/* In a tag's lower half, its stamp: the write was one client's own, and no round. */
#define BATCH_OF_SETS (1U << 31)

static inline uint32_t batch_group(uint64_t batch)
{
    return (uint32_t)(batch >> 32);
}

static inline uint32_t bundle_pair(uint32_t number, uint32_t count)
{
    return number << 16 | count;
}

static inline uint32_t bundle_number(uint32_t pair)
{
    return pair >> 16;
}

static inline uint32_t bundle_count(uint32_t pair)
{
    return pair & UINT16_MAX;
}

void frame_encode(const frame *f, uint8_t out[FRAME_HEADER_BYTES]);

/* Gives a frame's key and its length with the header, both unchecked. */
uint64_t frame_peek(const uint8_t in[FRAME_HEADER_BYTES], uint64_t *key);

/* Checks all that can be checked without knowing the key, so that the payload is safe to accept. */
gkv_status frame_decode(const uint8_t in[FRAME_HEADER_BYTES], frame *f, fault *err);

/* The payload of a refusal or a failure. */
void put_fault(writer *w, const fault *why);
void get_fault(reader *r, fault *why);
void get_farewell(const frame *f, reader *r, const char *sender, fault *why); /* of a FAIL */

#define fault_protocol(err, ...) fault_set(err, GKV_E_PROTOCOL, __VA_ARGS__)

/* Fails if reading a payload did. */
static inline gkv_status check_read(const reader *r, const char *what, fault *err)
{
    return r->failed ? fault_protocol(err, "malformed %s", what) : GKV_OK;
}
