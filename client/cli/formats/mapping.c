#include "client/cli/formats/mapping.h"

#include "client/cli/support/must.h"

#include <sys/mman.h>
#include <sys/stat.h>

/* All of a file: a model may have more tensors than a process may have mappings. */
typedef struct region {
    int fd;
    char *start;
    size_t bytes;
} region;

static gkv_status find_region(mapping *m, int fd, const region **found, fault *err)
{
    for (size_t i = 0; i < m->count; i++) {
        *found = &m->regions[i];
        if (m->regions[i].fd == fd)
            return GKV_OK;
    }
    struct stat info;
    if (fstat(fd, &info) != 0)
        return fault_errno(err, "cannot read");
    void *start = mmap(NULL, (size_t)info.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
    if (start == MAP_FAILED)
        return fault_errno(err, "cannot map");
    m->regions = must(reallocarray(m->regions, m->count + 1, sizeof *m->regions));
    m->regions[m->count] = (region){fd, start, (size_t)info.st_size};
    *found = &m->regions[m->count++];
    return GKV_OK;
}

gkv_status mapping_find(mapping *m, place at, uint64_t bytes, const void **data, fault *err)
{
    const region *r;
    *data = NULL;
    if (bytes == 0)
        return GKV_OK;
    TRY(find_region(m, at.fd, &r, err));
    if (at.offset + bytes > r->bytes)
        return fault_set(err, GKV_E_DATA, "truncated while it was read");
    *data = r->start + at.offset;
    return GKV_OK;
}

void mapping_fini(mapping *m)
{
    for (size_t i = 0; i < m->count; i++)
        munmap(m->regions[i].start, m->regions[i].bytes);
    free(m->regions);
}
