/* The optimizers in f64, an element at a time. */
#include "math/loops.h"
#include "math/vector.h"

typedef double number;
typedef double real;
typedef int64_t mask;
#define NUMBER_MAX DBL_MAX
#define root sqrt
#define magnitude fabs
#define any_of(m, n) ((m) != 0)

#include "math/update.h"

bool update_f64(const optimizer_step *step)
{
    return update(step, step->limit < DBL_MAX ? step->limit : DBL_MAX);
}
