/* Listing and describing keys. */
#pragma once

#include "client/lib/calls.h"

/* Shows `visit` the job's parts: with FLAG_ALL_PARTS all, and otherwise one per key. */
typedef gkv_status (*part_visitor)(void *arg, const part_info *info, fault *err);
gkv_status list_parts(gkv *kv, const char *glob, uint32_t flags, part_visitor visit, void *arg,
                      fault *err);

gkv_status look_up_key(gkv *kv, const char *name, part_info *info, fault *err);
