/* A client that writes and reads its frames by itself, on a plain socket. */
#pragma once

#include "wire/frame.h"

/* A connection on which frames may follow. The daemon would put up with its silence for an hour. */
int raw_connect(int port, uint32_t lane);

bool raw_send_header(int fd, frame f); /* false if the peer has closed */

/* Reads the next frame that is no ping, with its header, and returns its length. */
size_t raw_receive_frame(int fd, uint8_t *bytes, size_t room_bytes);
