#include "client/cli/support/json_file.h"

#include "base/text.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static gkv_status parse(FILE *file, const char *path, json_t **out, fault *err)
{
    int first = getc(file);
    if (ferror(file))
        return fault_errno(err, "cannot read %s", path);
    if (first == EOF)
        return fault_set(err, GKV_E_DATA, "%s is empty", path);
    if (first == 0xff || first == 0xfe)
        return fault_set(err, GKV_E_DATA, "%s is in UTF-16: save it as UTF-8", path);
    if (first != 0xef || getc(file) != 0xbb || getc(file) != 0xbf)
        ungetc(first, file);

    json_error_t error;
    *out = json_loadf(file, JSON_REJECT_DUPLICATES, &error);
    if (!*out)
        return fault_set(err, GKV_E_DATA, "%s is not valid JSON: line %d, column %d: %s", path,
                         error.line, error.column, error.text);
    return GKV_OK;
}

gkv_status json_file_read(const char *path, json_t **out, fault *err)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return fault_errno(err, "cannot open %s", path);
    gkv_status status = parse(file, path, out, err);
    fclose(file);
    return status;
}

gkv_status json_read_count(const json_t *object, const char *name, int64_t max, int64_t *out,
                           fault *err)
{
    const json_t *member = json_object_get(object, name);
    if (!member)
        return fault_set(err, GKV_E_DATA, "%s is missing", name);
    double number = json_is_number(member) ? json_number_value(member) : -1;
    if (json_is_string(member)) {
        char *end;
        number = text_to_real(json_string_value(member), &end);
        if (end == json_string_value(member) || end[strspn(end, " \t")])
            number = -1;
    }
    if (number >= 0 && number <= (double)max && number == floor(number)) {
        *out = (int64_t)number;
        return GKV_OK;
    }
    char *shown = json_dumps(member, JSON_ENCODE_ANY);
    fault_format(err, GKV_E_DATA, "%s is %.80s, but must be a whole number from 0 to %" PRId64,
                 name, shown ? shown : "wrong", max);
    free(shown);
    return GKV_E_DATA;
}
