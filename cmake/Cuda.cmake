# Finds a CUDA toolkit and sets KARAT_HAVE_CUDA. Without one, everything but the golden kernels still builds.
include(CheckLanguage)

set(KARAT_HAVE_CUDA OFF)
if(NOT KARAT_KERNELS)
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(KARAT_NVCC nvcc PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
  if(KARAT_NVCC)
    set(CMAKE_CUDA_COMPILER ${KARAT_NVCC} CACHE FILEPATH "The CUDA compiler" FORCE)
  else()
    message(STATUS "No nvcc found: building without the golden kernels")
    return()
  endif()
endif()

set(KARAT_CUDA_ARCHITECTURES "" CACHE STRING "Such as 80;90a. Default: the GPU present, else 90a")
if(NOT KARAT_CUDA_ARCHITECTURES)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE capabilities RESULT_VARIABLE status ERROR_QUIET)
  set(KARAT_CUDA_ARCHITECTURES 90a)
  if(status EQUAL 0 AND capabilities MATCHES "^([89]|1[0-9])\\.([0-9])" AND NOT CMAKE_MATCH_0 STREQUAL "9.0")
    set(KARAT_CUDA_ARCHITECTURES ${CMAKE_MATCH_1}${CMAKE_MATCH_2})
  endif()
endif()
list(TRANSFORM KARAT_CUDA_ARCHITECTURES APPEND -real OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)

enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.26 AND NOT TARGET CUDA::nvToolsExt)
  # Debian 12's FindCUDAToolkit sets a property on this library, which CUDA 13 does not have.
  add_library(CUDA::nvToolsExt INTERFACE IMPORTED)
endif()
find_package(CUDAToolkit 13 REQUIRED)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20) # CMake 3.25.1 does not know the flag
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(KARAT_HAVE_CUDA ON)
message(STATUS "Building the golden kernels for: ${KARAT_CUDA_ARCHITECTURES}")
