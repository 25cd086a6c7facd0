// The typed API of all the golden kernels.
#pragma once

#include "karat/activation.h"
#include "karat/attention.h"
#include "karat/block_scale.h"
#include "karat/cast.h"
#include "karat/decode.h"
#include "karat/gemm.h"
#include "karat/layout.h"
#include "karat/linalg.h"
#include "karat/norm.h"
#include "karat/softmax.h"
#include "karat/transpose.h"
