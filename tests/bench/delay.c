/* delay MS TAP TAP: a cable with a delay, for kernels that lack netem.
 *
 * Makes two tap devices and passes each one's packets to the other MS milliseconds later. It takes
 * them unsegmented and unchecksummed, as a network card would, and so keeps up with gigabits. */
#include "base/clock.h"
#include "tests/bench/trial.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define MAX_PACKET_BYTES (66 * KIB)
#define MAX_HELD 65536 /* per direction; beyond it the device's own queue fills and drops */

typedef struct packet {
    uint64_t due_us;
    size_t len;
    void *data;
} packet;

typedef struct direction {
    int from, to;
    packet held[MAX_HELD];
    size_t taken, delivered;
} direction;

static int open_tap(const char *name)
{
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (fd < 0 || ioctl(fd, TUNSETIFF, &request) != 0 ||
        ioctl(fd, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4) != 0)
        die("cannot make the tap device %s: %s", name, strerror(errno));
    return fd;
}

static void take(direction *d, uint64_t delay_us)
{
    static char buffer[MAX_PACKET_BYTES];
    while (d->taken - d->delivered < MAX_HELD) {
        ssize_t len = read(d->from, buffer, sizeof buffer);
        if (len <= 0)
            break;
        void *copy = memcpy(must_alloc((size_t)len, 1), buffer, (size_t)len);
        d->held[d->taken++ % MAX_HELD] = (packet){clock_now_us() + delay_us, (size_t)len, copy};
    }
}

/* Returns how long it is until the next packet is due. */
static uint64_t deliver(direction *d)
{
    for (; d->delivered < d->taken; d->delivered++) {
        const packet *next = &d->held[d->delivered % MAX_HELD];
        uint64_t now_us = clock_now_us();
        if (next->due_us > now_us)
            return next->due_us - now_us;
        if (write(d->to, next->data, next->len) < 0 && errno != EIO) /* EIO: not up yet */
            die("cannot pass a packet on: %s", strerror(errno));
        free(next->data);
    }
    return UINT64_MAX;
}

int main(int argc, char **argv)
{
    if (argc != 4)
        die("usage: delay MS TAP TAP");
    uint64_t delay_us = must_parse(argv[1]) * 1000;
    static direction there, back;
    there.from = back.to = open_tap(argv[2]);
    there.to = back.from = open_tap(argv[3]);
    puts("ready");
    fflush(stdout);

    for (;;) {
        take(&there, delay_us);
        take(&back, delay_us);
        uint64_t wait_us = min_u64(min_u64(deliver(&there), deliver(&back)), 999999);
        struct pollfd fds[] = {{there.from, POLLIN}, {back.from, POLLIN}};
        ppoll(fds, COUNT_OF(fds), &(struct timespec){.tv_nsec = (long)wait_us * 1000}, NULL);
    }
}
