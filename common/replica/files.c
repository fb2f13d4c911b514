/* A slot's files go to a new backup beside the seed, one piece at a time. The shard's own requests
 * to the disk wait meanwhile, in both copies, so the files are those of the seed's instant. */
#include "replica/state.h"

#include "shard/disk_requests.h"

#include <stdlib.h>

#define PIECE_BYTES (FRAME_MAX_PAYLOAD_BYTES - 4 * KIB)
#define MOST_PATH_BYTES KIB

static disk_request *request_new(replica *r, disk_task kind, const char *name, uint64_t offset)
{
    disk_request *e = calloc(1, sizeof *e);
    if (!e) {
        tether_cut(r, &(fault){GKV_E_MEMORY, "out of memory"});
        return NULL;
    }
    e->queue = &r->files;
    e->kind = kind;
    e->progress_us = r->now_us - r->mirror.clock_offset_us;
    e->fetch = (fetch){.first = offset, .count = PIECE_BYTES};
    put_bytes(&e->ids, name, strlen(name) + 1);
    return e;
}

static void ask_disk(replica *r, disk_request *e)
{
    r->files.request = e;
    if (e)
        r->config.disk.send(r->config.disk.arg, e);
}

void files_end(replica *r)
{
    writer_fini(&r->files.names);
    r->files = (file_transfer){.request = r->files.request};
    errands_send(r);
}

/* ---- The primary ---- */

static void finish_sending(replica *r)
{
    tether_send_urgent(r, &(frame){FRAME_FILE, .flags = FLAG_LAST}, &(writer){0});
    files_end(r);
}

void files_begin(replica *r)
{
    r->files.under_way = true;
    if (r->config.disk.send)
        ask_disk(r, request_new(r, DISK_LIST_FILES, "", 0));
    else
        finish_sending(r);
}

static const char *present_name(const file_transfer *t)
{
    return t->name_at < t->names.len ? (const char *)t->names.data + t->name_at : NULL;
}

void files_go_on(replica *r)
{
    file_transfer *t = &r->files;
    if (!t->under_way || t->request)
        return;
    if (present_name(t))
        ask_disk(r, request_new(r, DISK_READ_FILE, present_name(t), t->offset));
    else
        finish_sending(r);
}

static void send_piece(replica *r, const disk_request *e)
{
    file_transfer *t = &r->files;
    writer body = {0};
    put_text(&body, present_name(t));
    put_bytes(&body, e->data.data, e->data.len);
    tether_send_urgent(r, &(frame){FRAME_FILE, .offset = t->offset}, &body);
    writer_fini(&body);
    t->offset += e->data.len;
    if (e->data.len < PIECE_BYTES) {
        t->name_at += strlen(present_name(t)) + 1;
        t->offset = 0;
    }
}

/* ---- The backup ---- */

gkv_status files_take(replica *r, const frame *f, slice payload, fault *err)
{
    if (!r->files.under_way || r->files.request || !(r->config.disk.send || f->flags & FLAG_LAST))
        return fault_protocol(err, "a file out of turn");
    if (f->flags & FLAG_LAST) {
        files_end(r);
        r->tether.progress |= HAS_FILES;
        progress_due(r);
        return GKV_OK;
    }
    reader body = reader_of(payload.data, payload.len);
    const char *name = get_text(&body, MOST_PATH_BYTES);
    TRY(check_read(&body, "piece of a file", err));
    disk_request *e = request_new(r, DISK_WRITE_FILE, name, f->offset);
    if (e)
        put_bytes(&e->data, body.data, body.len);
    ask_disk(r, e);
    return GKV_OK;
}

/* ---- Both ---- */

void files_disk_done(replica *r, disk_request *e)
{
    r->files.request = NULL;
    if (!r->files.under_way || r->stopped) {
        disk_request_free(e);
        return;
    }
    if (e->error.status != GKV_OK) {
        tether_cut(r, &e->error);
    } else if (e->kind == DISK_LIST_FILES) {
        r->files.names = e->data;
        e->data = (writer){0};
        files_go_on(r);
    } else if (e->kind == DISK_READ_FILE) {
        send_piece(r, e);
    } else {
        tether_send_urgent(r, &(frame){FRAME_FILE}, &(writer){0});
    }
    disk_request_free(e);
}
