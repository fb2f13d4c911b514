#include "client/cli/formats/zip_window.h"

#include "client/cli/support/must.h"

#include <errno.h>

typedef struct window {
    place start;
    uint64_t len, read_at;
    uint64_t written, write_at;
    progress *bar;
    zip_error_t error;
} window;

static zip_int64_t fail(window *w, int code)
{
    zip_error_set(&w->error, code, errno);
    return -1;
}

static zip_int64_t read_some(window *w, void *data, uint64_t len)
{
    fault unused; /* libzip takes errno */
    len = min_u64(len, w->len - w->read_at);
    if (disk_read(place_after(w->start, w->read_at), data, len, &unused) != GKV_OK)
        return fail(w, ZIP_ER_READ);
    w->read_at += len;
    progress_add(w->bar, len);
    return (zip_int64_t)len;
}

static zip_int64_t write_some(window *w, const void *data, uint64_t len)
{
    fault unused;
    if (disk_write(place_after(w->start, w->write_at), data, len, &unused) != GKV_OK)
        return fail(w, ZIP_ER_WRITE);
    w->write_at += len;
    w->written = max_u64(w->written, w->write_at);
    return (zip_int64_t)len;
}

static zip_int64_t seek(window *w, uint64_t *at, uint64_t end, void *args, uint64_t args_len)
{
    zip_int64_t to = zip_source_seek_compute_offset(*at, end, args, args_len, &w->error);
    if (to < 0)
        return -1;
    *at = (uint64_t)to;
    return 0;
}

static zip_int64_t serve(void *arg, void *data, zip_uint64_t len, zip_source_cmd_t request)
{
    window *w = arg;
    switch (request) {
    case ZIP_SOURCE_SUPPORTS:
        return ZIP_SOURCE_SUPPORTS_WRITABLE;
    case ZIP_SOURCE_STAT:
        zip_stat_init(data);
        ((zip_stat_t *)data)->size = w->len;
        ((zip_stat_t *)data)->valid = ZIP_STAT_SIZE;
        return sizeof(zip_stat_t);
    case ZIP_SOURCE_OPEN:
        w->read_at = 0;
        return 0;
    case ZIP_SOURCE_READ:
        return read_some(w, data, len);
    case ZIP_SOURCE_SEEK:
        return seek(w, &w->read_at, w->len, data, len);
    case ZIP_SOURCE_TELL:
        return (zip_int64_t)w->read_at;
    case ZIP_SOURCE_WRITE:
        return write_some(w, data, len);
    case ZIP_SOURCE_SEEK_WRITE:
        return seek(w, &w->write_at, w->written, data, len);
    case ZIP_SOURCE_TELL_WRITE:
        return (zip_int64_t)w->write_at;
    case ZIP_SOURCE_ERROR:
        return zip_error_to_data(&w->error, data, len);
    case ZIP_SOURCE_FREE:
        zip_error_fini(&w->error);
        free(w);
        return 0;
    default: /* to begin, commit, roll back and close is up to the file's owner */
        return 0;
    }
}

zip_source_t *zip_window_new(place start, uint64_t len, progress *bar)
{
    window *w = must(malloc(sizeof *w));
    *w = (window){.start = start, .len = len, .bar = bar};
    zip_error_init(&w->error);
    return must(zip_source_function_create(serve, w, NULL));
}
