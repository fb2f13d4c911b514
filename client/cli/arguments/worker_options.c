#include "client/cli/arguments/worker_options.h"

#include <ctype.h>
#include <stdlib.h>

const char *worker_mode_name(int mode)
{
    static const char *const names[] = {"ps", "allreduce", "hybrid"};
    return NAME_AT(names, mode);
}

short_text worker_variable(const char *name)
{
    short_text out = {"GRADKV_"};
    for (; *name; name++)
        text_append(out.text, sizeof out.text, "%c", toupper((unsigned char)*name));
    return out;
}

const char *worker_option(const invocation *call, const char *name)
{
    const char *value = invocation_option(call, name);
    if (!value)
        value = getenv(worker_variable(name).text);
    return value && *value ? value : NULL;
}
