/* Where things are in a data directory, and looking at what is there.
 *
 * Only ENOENT means that something is absent. Any other failure to look is an error. */
#pragma once

#include "store/store.h"

#include <limits.h>

#define SAVE_NAME "saved"
#define MARK_NAME "held"
#define CONFIRMED_NAME "confirmed"

struct store {
    int lock;
    char root[];
};

typedef struct path {
    char text[PATH_MAX];
} path;

PRINTF_LIKE(2, 3) path path_join(const char *directory, const char *format, ...);
path job_path(const store *s, const char *job);
path generation_path(const store *s, const char *job, generation g);
path file_path(const char *directory, seat at);

gkv_status path_exists(path at, bool *exists, fault *err);
gkv_status make_directory(path at, fault *err);
gkv_status remove_directory(const char *directory, fault *err); /* and its files */

/* Renames a directory for good, in the place of any that has the new name. */
gkv_status move_directory(path from, path to, fault *err);

/* Makes an empty file. That is not synced, and may fail. */
void leave_hint(path at);

/* Whether the name ends in that character and a hash. */
bool ends_in_hash(const char *name, char separator);

typedef gkv_status (*entry_visitor)(void *arg, const char *directory, const char *name, fault *err);
gkv_status each_entry(const char *directory, entry_visitor visit, void *arg, fault *err);

/* What a generation's directory holds, and who wrote it, as far as the files' names tell. */
typedef struct survey {
    holding holding;
    seat writers;
    uint32_t files;
    bool mixed; /* they are of different seats */
} survey;

gkv_status survey_directory(const char *directory, survey *out, fault *err);
