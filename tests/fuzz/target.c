#include "tests/fuzz/target.h"

#include "base/text.h"

#include <ftw.h>
#include <glob.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

const fuzz_target *const fuzz_targets[] = {
    &fuzz_shard,         &fuzz_worker,   &fuzz_library,
    &fuzz_checkpoint,    &fuzz_codec,    &fuzz_options,
    &fuzz_tensor_file,   &fuzz_manifest, &fuzz_rank_table,
    &fuzz_shared_memory, &fuzz_small,    &fuzz_publication,
    &fuzz_delta,         NULL,
};

void require_fail(const char *file, int line, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    fprintf(stderr, "%s:%d: ", file, line);
    vfprintf(stderr, format, args);
    fputc('\n', stderr);
    va_end(args);
    abort();
}

void require_printable(const char *text)
{
    REQUIRE(text_is_utf8(text));
    for (const unsigned char *c = (const unsigned char *)text; *c; c++)
        REQUIRE(*c >= ' ' && *c != 0x7f && !(c[0] == 0xc2 && c[1] < 0xa0));
}

bool accepted(gkv_status status, const fault *err)
{
    if (status == GKV_OK)
        return true;
    REQUIRE(err->status == status && *err->message);
    require_printable(err->message);
    return false;
}

void *spare_alloc(size_t bytes)
{
    void *block = reallocarray(NULL, 1, bytes ? bytes : 1);
    REQUIRE(block);
    return block;
}

char *rest_as_text(reader *input)
{
    size_t len = input->failed ? 0 : input->len;
    char *text = calloc(1, len + 1);
    REQUIRE(text);
    if (len > 0)
        memcpy(text, get_bytes(input, len), len);
    return text;
}

const char *as_file(const void *data, size_t len)
{
    static int fd = -1;
    static char path[32];
    if (fd < 0) {
        fd = memfd_create("input", MFD_CLOEXEC);
        snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    }
    REQUIRE(len == 0 || pwrite(fd, data, len, 0) == (ssize_t)len);
    REQUIRE(ftruncate(fd, (off_t)len) == 0);
    return path;
}

void directory_make(char path[DIRECTORY_BYTES])
{
    const char *parent = getenv("TMPDIR");
    snprintf(path, DIRECTORY_BYTES, "%s/gradkv-fuzz-XXXXXX", parent ? parent : "/tmp");
    REQUIRE_THAT(mkdtemp(path), "cannot make %s", path);
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *at)
{
    (void)info, (void)type, (void)at;
    return remove(path);
}

void directory_remove(const char *path)
{
    REQUIRE(nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS) == 0);
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses this name. */
int __wrap_fsync(int fd);
int __wrap_fsync(int fd)
{
    (void)fd;
    return 0; /* no input is worth waiting for the disk */
}
/* NOLINTEND(bugprone-reserved-identifier) */

void sow_writer(sow_fn *sow, writer *w)
{
    REQUIRE(!w->failed);
    sow(w->data, w->len);
    writer_fini(w);
}

void sow_text(sow_fn *sow, uint8_t choice, const char *text)
{
    writer w = {0};
    put_u8(&w, choice);
    put_bytes(&w, text, strlen(text));
    sow_writer(sow, &w);
}

void sow_file(sow_fn *sow, const char *path)
{
    FILE *in = fopen(path, "re");
    REQUIRE_THAT(in, "cannot read %s", path);
    writer w = {0};
    uint8_t block[4096];
    for (size_t len; !feof(in) && !ferror(in) && (len = fread(block, 1, sizeof block, in)) > 0;)
        put_bytes(&w, block, len);
    fclose(in);
    sow_writer(sow, &w);
}

size_t sow_files(sow_fn *sow, const char *pattern)
{
    char whole[4096];
    snprintf(whole, sizeof whole, "%s/%s", SOURCE_DIR, pattern);
    glob_t found;
    size_t count = glob(whole, 0, NULL, &found) == 0 ? found.gl_pathc : 0;
    for (size_t i = 0; i < count; i++)
        sow_file(sow, found.gl_pathv[i]);
    globfree(&found);
    return count;
}
