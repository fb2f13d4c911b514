#include "roster/peer.h"

#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>

void peer_reply(peer *p, const frame *asked, writer *body)
{
    outbox_add(&p->out, &(frame){FRAME_REPLY, .key = asked->key, .call = asked->call}, body);
}

void peer_refuse(peer *p, const frame *asked, const fault *why)
{
    writer body = {0};
    put_fault(&body, why);
    outbox_add(&p->out, &(frame){FRAME_REFUSAL, .key = asked->key, .call = asked->call}, &body);
}

void peer_notice(peer *p, const char *format, ...)
{
    char raw[FAULT_MESSAGE_BYTES], line[FAULT_MESSAGE_BYTES];
    va_list args;
    va_start(args, format);
    vsnprintf(raw, sizeof raw, format, args);
    va_end(args);
    text_escape(line, sizeof line, raw);
    writer body = {0};
    put_text(&body, line);
    outbox_add(&p->out, &(frame){FRAME_NOTICE}, &body);
}

void peer_dismiss(peer *p, const fault *why)
{
    writer body = {0};
    put_fault(&body, why);
    outbox_clear(&p->out);
    outbox_add(&p->out, &(frame){FRAME_FAIL}, &body);
    p->dismissed = true;
    p->run = NULL;
}
