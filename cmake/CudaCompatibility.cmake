# Lets Debian 12's CMake 3.25.1 work with CUDA 12.8 or later and C++20. Include it before find_package(CUDAToolkit).
if(CMAKE_VERSION VERSION_LESS 3.26)
  if(NOT TARGET CUDA::nvToolsExt)
    add_library(CUDA::nvToolsExt INTERFACE IMPORTED) # FindCUDAToolkit sets a property on it, but CUDA 13 has none
  endif()
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
