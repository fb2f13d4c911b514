/* Plain blocking TCP sockets on 127.0.0.1. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* A port that stays free until the test ends, for a server that binds it with SO_REUSEADDR. Until
 * one does, connections to it are refused. */
int socket_reserve_port(void);
const char *socket_reserve_address(void); /* the same, as 127.0.0.1:PORT */

int socket_listen(int *port); /* on a free port */
int socket_connect(int port);

bool socket_send(int fd, const void *data, size_t len_bytes); /* false if the peer has closed */
bool socket_receive(int fd, void *data, size_t len_bytes);

/* Discards what arrives until the peer closes, then closes too. */
void socket_await_close(int fd);
