/* The client's way from an address to a welcomed stream. */
#pragma once

#include "net/address.h"
#include "net/stream.h"
#include "net/tls.h"
#include "wire/hello.h"

typedef struct dial_config {
    tls_context *security; /* NULL for plain text */
    bool any_host_name;    /* accept a trusted certificate whatever host it names */
    bool once;             /* do not try again, unless the resolver says to */
    bool shares_memory;    /* offer to, if the server is on this host */
    uint64_t deadline_us;  /* by clock_now_us() */

    bool (*give_up)(void *arg); /* asked every 100 ms; may be NULL */
    void *arg;
    bool quotes_refusal; /* as it is, since it answers an errand */
} dial_config;

typedef struct dialled {
    stream stream;
    welcome answer; /* if the stream is not in shared memory, `declined` says why */
    address own;    /* this end of the TCP connection */
} dialled;

/* Blocks the calling thread to resolve, connect, secure and greet. Tries again while the name does
 * not resolve, nobody listens, or the connection drops unanswered. Reads nothing past the welcome,
 * so the socket's readiness shows whatever follows it. Every message names the address.
 *
 * GKV_E_TIMEOUT      the deadline passed; the message has the last try's failure
 * GKV_E_LOST         the one try of `once` failed
 * GKV_E_INTERRUPTED  `give_up` said so
 * GKV_E_DENIED       either end did not accept the other's credentials, or only one uses TLS
 * GKV_E_PROTOCOL     what answered is not gradkv
 * GKV_E_UNSUPPORTED  the two have no version in common
 * A refusal keeps the status that the server gave it. */
gkv_status dial(const address *to, const hello *greeting, const dial_config *config, dialled *out,
                fault *err);
