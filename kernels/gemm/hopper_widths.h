// The tile widths that the Hopper pipeline has for each Method, the preferred one first.
#pragma once

#include <array>

namespace karat::kernels::pipeline {

inline constexpr std::array kPlainWidths = {256, 240, 224, 208, 192, 176, 160, 144,
                                            128, 112, 96,  80,  64,  48,  32};
inline constexpr std::array kBlockScaleWidths = {256, 224, 192, 176, 160, 144, 128, 112, 96, 80, 64, 48, 32};
inline constexpr std::array kColumnScaleWidths = {192, 128, 64};
inline constexpr std::array kShortRunWidths = {128};
inline constexpr std::array kPrenormWidths = {32};
inline constexpr std::array kIntegerWidths = {256, 192, 128, 64};
/// Those that apply an activation themselves.
inline constexpr std::array kFusedPlainWidths = {256, 224, 192, 160, 128, 96, 64};
inline constexpr std::array kFusedScaleWidths = {256, 192, 128};

}  // namespace karat::kernels::pipeline
