/* Preloaded into a program, makes busy.invalid a name of 127.0.0.1, whose every other look-up fails
 * for the moment. */
#include <dlfcn.h>
#include <netdb.h>
#include <string.h>

int getaddrinfo(const char *name, const char *service, const struct addrinfo *req,
                struct addrinfo **pai)
{
    static _Thread_local unsigned lookups;
    if (name && strcmp(name, "busy.invalid") == 0) {
        if (lookups++ % 2 == 0)
            return EAI_AGAIN;
        name = "127.0.0.1";
    }
    return ((__typeof__(&getaddrinfo))dlsym(RTLD_NEXT, "getaddrinfo"))(name, service, req, pai);
}
