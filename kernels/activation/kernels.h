// The kernels of activation_fwd that have a file of their own.
#pragma once

#include "karat/activation.h"

namespace karat::kernels {

const char* quantizing_declines(const ActivationFwdArgs& args);
void run_quantizing(const ActivationFwdArgs& args, const Launch& launch);

}  // namespace karat::kernels
