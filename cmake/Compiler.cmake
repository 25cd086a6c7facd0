# Settings that every karat target shares.
include(CheckCXXSourceRuns)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_INSTALL_RPATH $ORIGIN/../lib/karat)

find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE_PROGRAM})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE_PROGRAM})
endif()

check_cxx_source_runs("int main() { return __builtin_cpu_supports(\"avx2\") && __builtin_cpu_supports(\"fma\") ? 0 : 1; }"
                      KARAT_BUILD_MACHINE_HAS_AVX2)
option(KARAT_AVX2 "Use AVX2 and FMA, which make references several times faster" ${KARAT_BUILD_MACHINE_HAS_AVX2})

# Contraction is off because generated inputs have to be the same bits with and without FMA.
set(karat_cxx_options -Wall -Wextra -Wshadow -Wno-missing-field-initializers -ffp-contract=off
                      -fno-semantic-interposition)
if(KARAT_AVX2)
  list(APPEND karat_cxx_options -march=x86-64-v3)
endif()
if(KARAT_WERROR)
  list(APPEND karat_cxx_options -Werror)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  list(APPEND karat_cxx_options -Wno-restrict) # GCC 12 sees overlaps in std::string's operator+ (GCC bug 105329)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${karat_cxx_options}>")

# The checker and its tests precompile these. ccache would not cache a file that uses a precompiled header.
set(KARAT_COMMON_HEADERS <algorithm> <array> <cmath> <filesystem> <functional> <map> <memory> <mutex> <numeric>
                         <optional> <set> <span> <string> <variant> <vector> <fmt/core.h>)
if(CCACHE_PROGRAM)
  set(CMAKE_DISABLE_PRECOMPILE_HEADERS ON)
endif()
