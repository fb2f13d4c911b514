#include "client/cli/support/path.h"

#include "client/cli/support/must.h"

#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

char *path_in(const char *folder, const char *name)
{
    return must_print("%s%s%s", folder, path_ends_with(folder, "/") ? "" : "/", name);
}

char *path_folder(const char *path)
{
    char *copy = must(strdup(path));
    char *folder = must(strdup(dirname(copy)));
    free(copy);
    return folder;
}

bool path_ends_with(const char *path, const char *ending)
{
    size_t len = strlen(path), ending_len = strlen(ending);
    return len >= ending_len && strcasecmp(path + len - ending_len, ending) == 0;
}

bool path_is_folder(const char *path)
{
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

bool path_is_file(const char *path)
{
    struct stat info;
    return stat(path, &info) == 0 && S_ISREG(info.st_mode);
}

gkv_status path_make_folders(const char *path, fault *err)
{
    char partial[PATH_MAX];
    for (const char *end = path; *end;) {
        end = strchrnul(end + 1, '/');
        snprintf(partial, sizeof partial, "%.*s", (int)(end - path), path);
        if (mkdir(partial, 0777) != 0 && errno != EEXIST)
            return fault_errno(err, "cannot make the directory %s", partial);
    }
    return GKV_OK;
}
