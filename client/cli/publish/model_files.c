#include "client/cli/publish/model_files.h"

#include "base/text.h"
#include "client/cli/formats/model.h"
#include "client/cli/support/path.h"

#include <limits.h>
#include <string.h>

bool model_file_travels(const char *name)
{
    static const char *const extensions[] = {".json", ".txt",   ".model", ".jinja", ".tiktoken",
                                             ".spm",  ".codes", ".yaml",  ".py"};
    for (size_t i = 0; i < COUNT_OF(extensions); i++)
        if (path_ends_with(name, extensions[i]))
            return model_file_is_allowed(name);
    return false;
}

bool model_file_is_allowed(const char *name)
{
    return *name && *name != '.' && !strchr(name, '/') && strlen(name) <= NAME_MAX &&
           text_is_utf8(name) && !path_ends_with(name, ".safetensors") &&
           !path_ends_with(name, MODEL_INDEX_ENDING);
}
