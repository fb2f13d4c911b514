/* Carries news from the library's threads to a Python thread. No function here needs the GIL. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

typedef struct letter {
    struct letter *next;
    int level;
    char *line; /* of the log; NULL in a request's letter, which is part of the request */
    atomic_bool ready;
    bool wanted;
} letter;

typedef struct mailbox {
    pthread_mutex_t lock;
    pthread_cond_t arrived;
    letter *first, **end;
    int lines;
    bool closed;
} mailbox;

void mailbox_init(mailbox *box);
void mailbox_fini(mailbox *box);

/* Posts a copy of a log line. Whoever takes the letter frees it. */
void mailbox_log(mailbox *box, int level, const char *line);

/* A request's letter is posted once it is both ready and wanted, so that a request which is simply
 * waited for wakes no other thread. mailbox_want() says false, and does nothing, if it is ready. */
void mailbox_ready(mailbox *box, letter *completion);
bool mailbox_want(mailbox *box, letter *completion);

/* Waits for the next letter. NULL once the mailbox is closed and empty. */
letter *mailbox_take(mailbox *box);
void mailbox_close(mailbox *box);
