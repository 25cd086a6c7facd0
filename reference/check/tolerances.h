// The path under which own ops built for karat 0.1 include the tolerances.
#pragma once

#include "reference/model/tolerances.h"
