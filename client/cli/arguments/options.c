#include "client/cli/arguments/options.h"

#include <ctype.h>
#include <stdlib.h>

const char *options_mode_name(int mode)
{
    static const char *const names[] = {"ps", "allreduce", "hybrid"};
    return NAME_AT(names, mode);
}

short_text options_variable(const char *name)
{
    short_text out = {"GRADKV_"};
    for (; *name; name++)
        text_append(out.text, sizeof out.text, "%c", toupper((unsigned char)*name));
    return out;
}

const char *options_find(const invocation *call, const char *name)
{
    const char *value = invocation_option(call, name);
    if (!value)
        value = getenv(options_variable(name).text);
    return value && *value ? value : NULL;
}
