#include "client/cli/publish/hook.h"

#include "client/cli/publish/install.h"
#include "client/cli/support/must.h"

#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PUBLICATION, VERSION, NOTE, NOTE_PATH, FOLDER, OWN_VARIABLES };

static bool is_replaced(const char *pair, char *const *own)
{
    for (int i = 0; i < OWN_VARIABLES; i++)
        if (strncmp(pair, own[i], strcspn(own[i], "=") + 1) == 0)
            return true;
    return false;
}

/* Ours come first, and are the caller's to free. setenv() would keep every note for ever. */
static char **make_environment(const char *publication, const gkv_fetched *version, const mirror *m)
{
    size_t inherited = 0, count = OWN_VARIABLES;
    while (environ[inherited])
        inherited++;
    char **pairs = NEW(char *, OWN_VARIABLES + inherited);
    pairs[PUBLICATION] = must_print("GRADKV_PUBLICATION=%s", publication);
    pairs[VERSION] = must_print("GRADKV_VERSION=%" PRIu64, version->version);
    pairs[NOTE] = must_print("GRADKV_NOTE=%.*s", (int)min_u64(version->note_bytes, MOST_NOTE_BYTES),
                             version->note_bytes ? (const char *)version->note : "");
    pairs[NOTE_PATH] = must_print("GRADKV_NOTE_FILE=%s/" NOTE_FILE, m->current);
    pairs[FOLDER] = must_print("GRADKV_FOLDER=%s", m->path);
    for (char **pair = environ; *pair; pair++)
        if (!is_replaced(*pair, pairs))
            pairs[count++] = *pair;
    return pairs;
}

/* The shell does not inherit that a draft has SIGXFSZ ignored. */
static int start_shell(pid_t *pid, const char *shell_command, char *const *environment)
{
    posix_spawnattr_t how;
    sigset_t restored;
    sigemptyset(&restored);
    sigaddset(&restored, SIGXFSZ);
    posix_spawnattr_init(&how);
    posix_spawnattr_setsigdefault(&how, &restored);
    posix_spawnattr_setflags(&how, POSIX_SPAWN_SETSIGDEF);
    char *const argv[] = {"sh", "-c", (char *)shell_command, NULL};
    int error = posix_spawn(pid, "/bin/sh", NULL, &how, argv, environment);
    posix_spawnattr_destroy(&how);
    return error;
}

gkv_status hook_run(const char *shell_command, const char *publication, const gkv_fetched *version,
                    const mirror *m, fault *err)
{
    pid_t pid;
    char **environment = make_environment(publication, version, m);
    int error = start_shell(&pid, shell_command, environment), outcome;
    for (int i = 0; i < OWN_VARIABLES; i++)
        free(environment[i]);
    free(environment);
    errno = error;
    if (error != 0 || waitpid(pid, &outcome, 0) != pid)
        return fault_errno(err, "cannot run --exec");
    if (WIFSIGNALED(outcome))
        return fault_set(err, GKV_E_SYSTEM, "--exec was ended by signal %d", WTERMSIG(outcome));
    if (WEXITSTATUS(outcome) != 0)
        return fault_set(err, GKV_E_SYSTEM, "--exec exited with %d", WEXITSTATUS(outcome));
    return GKV_OK;
}
