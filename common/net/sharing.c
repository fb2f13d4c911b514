#include "net/sharing.h"

#include "base/hash.h"
#include "base/text.h"
#include "net/address.h"
#include "net/shared_link.h"

#include <fcntl.h>
#include <inttypes.h>
#include <openssl/crypto.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define BACKLOG 32            /* for a group of siblings, and some strangers */
#define RINGS_BYTES (4 * MIB) /* that a thread reads, until they are as small as can be */
#define SEALS (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) /* so that no access can fault */

typedef struct socket_name {
    struct sockaddr_un address;
    socklen_t len;
} socket_name;

static socket_name name_of(const memory_offer *offer)
{
    socket_name name = {{.sun_family = AF_UNIX}};
    int len = snprintf(name.address.sun_path + 1, sizeof name.address.sun_path - 1,
                       "gradkv-%016" PRIx64, offer->socket_id);
    name.len = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)len);
    return name;
}

static int unix_socket(void)
{
    return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

/* A token, and the descriptor that travels with it. */
typedef struct handover {
    struct note {
        uint64_t token[2];
        uint32_t sender;     /* among siblings, its rank */
        uint32_t ring_bytes; /* 0 if there is no memory, and the socket itself is the stream */
    } note;
    struct iovec body;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct msghdr message;
} handover;

static void handover_init(handover *p)
{
    *p = (handover){.body = {&p->note, sizeof p->note}};
    p->message = (struct msghdr){.msg_iov = &p->body,
                                 .msg_iovlen = 1,
                                 .msg_control = p->control,
                                 .msg_controllen = CMSG_LEN(sizeof(int))};
}

/* ---- The client ---- */

int sharing_listen(memory_offer *out, fault *why)
{
    uint64_t random[3] = {0};
    int fd = getrandom(random, sizeof random, 0) == sizeof random ? unix_socket() : -1;
    memory_offer offer = {.socket_id = random[0], .token = {random[1], random[2]}};
    socket_name name = name_of(&offer);
    if (fd < 0 || bind(fd, (struct sockaddr *)&name.address, name.len) != 0 ||
        listen(fd, BACKLOG) != 0) {
        fault_format_errno(why, "cannot listen on a Unix socket");
        sharing_stop_listening(fd);
        return -1;
    }
    *out = offer;
    return fd;
}

void sharing_stop_listening(int listener)
{
    if (listener >= 0)
        close(listener);
}

int sharing_offer(const stream *s, memory_offer *out, fault *why)
{
    if (!s->within_host) {
        fault_format(why, GKV_E_UNSUPPORTED, "it is on another host");
        return -1;
    }
    int fd = sharing_listen(out, why);
    address own = address_local(s->fd);
    if (fd >= 0)
        text_copy(out->from, sizeof out->from, address_format(&own).text);
    return fd;
}

static bool is_sound(int memory, size_t ring_bytes)
{
    struct stat about;
    int seals = fcntl(memory, F_GET_SEALS);
    return ring_bytes >= MIN_RING_BYTES && ring_bytes <= MAX_RING_BYTES &&
           (ring_bytes & (ring_bytes - 1)) == 0 && seals >= 0 && (seals & SEALS) == SEALS &&
           fstat(memory, &about) == 0 && (size_t)about.st_size == shared_link_bytes(ring_bytes);
}

/* Whether the caller has sent the token, and whatever memory it says. */
static bool take_call(const memory_offer *offer, stream *s, uint32_t *sender)
{
    handover p;
    handover_init(&p);
    ssize_t got = recvmsg(s->fd, &p.message, MSG_CMSG_CLOEXEC);
    const struct cmsghdr *rights = got > 0 ? CMSG_FIRSTHDR(&p.message) : NULL;
    int memory = -1;
    if (rights && rights->cmsg_type == SCM_RIGHTS && rights->cmsg_len == CMSG_LEN(sizeof memory))
        memcpy(&memory, CMSG_DATA(rights), sizeof memory);

    bool known =
        got == sizeof p.note && CRYPTO_memcmp(p.note.token, offer->token, sizeof offer->token) == 0;
    if (known && memory >= 0 && is_sound(memory, p.note.ring_bytes))
        s->shared = shared_link_new(memory, p.note.ring_bytes, s->fd, false);
    if (memory >= 0)
        close(memory);
    *sender = p.note.sender;
    return known && (s->shared || p.note.ring_bytes == 0);
}

gkv_status sharing_accept(int listener, const memory_offer *offer, stream *out, uint32_t *sender,
                          fault *err)
{
    for (int tries = 0; tries <= BACKLOG; tries++) {
        *out = (stream){accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC),
                        .within_host = true};
        if (out->fd < 0)
            break;
        if (take_call(offer, out, sender))
            return GKV_OK;
        stream_close(out);
    }
    return fault_set(err, GKV_E_SYSTEM, "this process could not receive or map its memory");
}

/* ---- The server ---- */

uint32_t sharing_ring_bytes(size_t peers)
{
    uint32_t bytes = MAX_RING_BYTES;
    while (bytes > MIN_RING_BYTES && bytes * peers >= RINGS_BYTES)
        bytes /= 2;
    return bytes;
}

/* Its pages are taken now, since a shortage later would be a signal. So would passing the limit. */
static gkv_status make_memory(int memory, size_t bytes, fault *err)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes)
        return fault_set(err, GKV_E_SYSTEM, "its limit on the size of files is too low");
    if (memory < 0 || fallocate(memory, 0, 0, (off_t)bytes) != 0 ||
        fcntl(memory, F_ADD_SEALS, SEALS) != 0)
        return fault_errno(err, "it cannot make shared memory");
    return GKV_OK;
}

static gkv_status send_note(int fd, int memory, const memory_offer *offer, struct note note,
                            fault *err)
{
    handover p;
    handover_init(&p);
    p.note = note;
    memcpy(p.note.token, offer->token, sizeof offer->token);
    struct cmsghdr *rights = (struct cmsghdr *)p.control;
    *rights = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof memory), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), &memory, sizeof memory);
    if (memory < 0)
        p.message.msg_controllen = 0;

    socket_name name = name_of(offer);
    if (connect(fd, (struct sockaddr *)&name.address, name.len) != 0 ||
        sendmsg(fd, &p.message, MSG_NOSIGNAL) != sizeof p.note)
        return fault_errno(err, "it cannot reach this process by a Unix socket");
    return GKV_OK;
}

static gkv_status link_by(int memory, const memory_offer *offer, struct note note, stream *out,
                          fault *err)
{
    if (note.ring_bytes)
        TRY(make_memory(memory, shared_link_bytes(note.ring_bytes), err));
    if ((out->fd = unix_socket()) < 0)
        return fault_errno(err, "it cannot open a Unix socket");
    if (note.ring_bytes && !(out->shared = shared_link_new(memory, note.ring_bytes, out->fd, true)))
        return fault_errno(err, "it cannot map shared memory");
    return send_note(out->fd, memory, offer, note, err);
}

gkv_status sharing_call(const memory_offer *offer, uint32_t ring_bytes, uint32_t sender,
                        stream *out, fault *err)
{
    *out = (stream){.fd = -1, .within_host = true};
    int memory = ring_bytes ? memfd_create("gradkv", MFD_CLOEXEC | MFD_ALLOW_SEALING) : -1;
    gkv_status status =
        link_by(memory, offer, (struct note){.sender = sender, ring_bytes}, out, err);
    if (memory >= 0)
        close(memory);
    if (status != GKV_OK)
        stream_close(out);
    return status;
}

gkv_status sharing_grant(const stream *s, const memory_offer *offer, size_t ring_bytes, stream *out,
                         fault *err)
{
    *out = (stream){.fd = -1, .within_host = true};
    address peer = address_peer(s->fd);
    if (ring_bytes == 0)
        return fault_set(err, GKV_E_UNSUPPORTED, "it has shared memory turned off");
    if (!s->within_host || strcmp(address_format(&peer).text, offer->from) != 0)
        return fault_set(err, GKV_E_UNSUPPORTED, "there is a proxy or tunnel on the way");
    return sharing_call(offer, (uint32_t)ring_bytes, 0, out, err);
}

uint64_t sharing_machine(void)
{
    char boot[64];
    struct stat namespace;
    int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    ssize_t len = fd >= 0 ? read(fd, boot, sizeof boot) : -1;
    if (fd >= 0)
        close(fd);
    if (len <= 0 || stat("/proc/thread-self/ns/net", &namespace) != 0)
        return 0;
    return hash_bytes(boot, (size_t)len, namespace.st_ino) | 1;
}
