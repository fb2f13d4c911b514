/* An intrusive, circular, doubly linked list. A node that is in no list points to itself. */
#pragma once

#include "base/util.h"

#include <stdbool.h>

typedef struct list {
    struct list *prev, *next;
} list;

static inline void list_init(list *node)
{
    node->prev = node->next = node;
}

static inline bool list_empty(const list *head)
{
    return head->next == head;
}

/* Links `node` in before `at`; before the head is the end of the list. */
static inline void list_append(list *at, list *node)
{
    node->prev = at->prev;
    node->next = at;
    at->prev->next = node;
    at->prev = node;
}

/* Harmless on a node that is in no list. */
static inline void list_remove(list *node)
{
    node->prev->next = node->next;
    node->next->prev = node->prev;
    list_init(node);
}

/* Unlinks and returns the first node, or NULL. */
static inline list *list_pop(list *head)
{
    list *node = head->next;
    if (node == head)
        return NULL;
    head->next = node->next;
    node->next->prev = head;
    list_init(node);
    return node;
}

static inline void *list_item(const list *head, list *node, size_t offset)
{
    return node && node != head ? (char *)node - offset : NULL;
}

#define LIST_HEAD_OF(head, type, member)                                                           \
    ((type *)list_item(head, (head)->next, offsetof(type, member)))
#define LIST_POP(head, type, member)                                                               \
    ((type *)list_item(head, list_pop(head), offsetof(type, member)))
#define LIST_AFTER(head, item, type, member)                                                       \
    ((type *)list_item(head, (item)->member.next, offsetof(type, member)))

/* The body may remove or free `item`, but no other node. */
#define LIST_EACH(type, item, head, member)                                                        \
    for (type *item = LIST_HEAD_OF(head, type, member), *item##_next;                              \
         (item) && (item##_next = LIST_AFTER(head, item, type, member), true);                     \
         (item) = item##_next)
