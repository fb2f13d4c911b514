#include "mailbox.h"

#include <stdlib.h>
#include <string.h>

/* Lines beyond this many are dropped while Python does not read them. */
#define MAX_WAITING_LINES 10000

void mailbox_init(mailbox *box)
{
    *box = (mailbox){.end = &box->first};
    pthread_mutex_init(&box->lock, NULL);
    pthread_cond_init(&box->arrived, NULL);
}

void mailbox_fini(mailbox *box)
{
    /* A request keeps its connection alive, so only lines can be left. */
    for (letter *next; box->first; box->first = next) {
        next = box->first->next;
        free(box->first);
    }
    pthread_cond_destroy(&box->arrived);
    pthread_mutex_destroy(&box->lock);
}

static void post(mailbox *box, letter *news)
{
    *box->end = news;
    box->end = &news->next;
    pthread_cond_signal(&box->arrived);
}

void mailbox_log(mailbox *box, int level, const char *line)
{
    size_t len_bytes = strlen(line) + 1;
    pthread_mutex_lock(&box->lock);
    letter *news = box->lines < MAX_WAITING_LINES ? malloc(sizeof *news + len_bytes) : NULL;
    if (news) {
        *news = (letter){.level = level, .line = memcpy(news + 1, line, len_bytes)};
        box->lines++;
        post(box, news);
    }
    pthread_mutex_unlock(&box->lock);
}

void mailbox_ready(mailbox *box, letter *completion)
{
    pthread_mutex_lock(&box->lock);
    if (completion->wanted)
        post(box, completion);
    completion->ready = true;
    pthread_mutex_unlock(&box->lock);
}

bool mailbox_want(mailbox *box, letter *completion)
{
    pthread_mutex_lock(&box->lock);
    bool in_time = !completion->ready;
    completion->wanted |= in_time;
    pthread_mutex_unlock(&box->lock);
    return in_time;
}

letter *mailbox_take(mailbox *box)
{
    pthread_mutex_lock(&box->lock);
    while (!box->first && !box->closed)
        pthread_cond_wait(&box->arrived, &box->lock);
    letter *news = box->first;
    if (news) {
        box->lines -= news->line != NULL;
        box->first = news->next;
        if (!box->first)
            box->end = &box->first;
    }
    pthread_mutex_unlock(&box->lock);
    return news;
}

void mailbox_close(mailbox *box)
{
    pthread_mutex_lock(&box->lock);
    box->closed = true;
    pthread_cond_signal(&box->arrived);
    pthread_mutex_unlock(&box->lock);
}
