/* The optimizers in f32, for each instruction set. */
#include "math/loops.h"
#include "math/vector.h"

typedef float number;
typedef vf32 real;
typedef vi32 mask;
#define NUMBER_MAX FLT_MAX
#define root v_sqrt
#define magnitude v_abs
#define any_of(m, n) ((v_mask_to_bits(m) & ((1U << (n)) - 1)) != 0)

#include "math/update.h"

bool ISA_NAME(update_f32)(const optimizer_step *step)
{
    return update(step, f32_at_most(step->limit));
}
