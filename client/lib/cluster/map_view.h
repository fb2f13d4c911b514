/* A job's map as users see it: with what each of its servers says of itself. */
#pragma once

#include "client/lib/client.h"

/* Asks the map's servers. `concerned` becomes its member of that name. */
gkv_status map_view_new(gkv *kv, const slot_map *m, const char *concerned, gkv_map **out,
                        fault *err);
