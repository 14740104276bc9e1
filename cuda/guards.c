// guards.h on the host device.

#define GP_FUNCTION static
#define GP_PUBLISH(to, value) __atomic_store_n(to, value, __ATOMIC_RELEASE)
#include "guards.h"

void graphpool_check(const gp_check* check) { gp_check_part(check, 0, 1); }
