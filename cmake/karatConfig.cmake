# find_package(karat). docs/own-kernels.md describes its targets.
include("${CMAKE_CURRENT_LIST_DIR}/karatTargets.cmake")

if(TARGET karat::kernels)
  include("${CMAKE_CURRENT_LIST_DIR}/CudaCompatibility.cmake")
  find_package(CUDAToolkit QUIET) # only a project that links karat::kernels has to have it
endif()
