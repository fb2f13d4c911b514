#include "wire/survey.h"

#include "base/text.h"

void put_job_survey(writer *w, const job_survey *s)
{
    put_bytes(w, s->slots, sizeof s->slots);
    put_text(w, s->trouble);
}

gkv_status get_job_survey(reader *r, job_survey *s, fault *err)
{
    for (size_t i = 0; i < COUNT_OF(s->slots); i++) {
        s->slots[i] = get_u8(r);
        r->failed |= s->slots[i] >= SLOT_SERVICE_COUNT;
    }
    text_copy(s->trouble, sizeof s->trouble, get_text(r, sizeof s->trouble - 1));
    return r->failed ? fault_set(err, GKV_E_PROTOCOL, "its survey of the job is malformed")
                     : GKV_OK;
}
