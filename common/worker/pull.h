/* Asking for values. */
#pragma once

#include "worker/send.h"

void pull_start(op *o);

/* The same as a step of another operation. */
void pull_values(op *o, void (*then)(op *o));
