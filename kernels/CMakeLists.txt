# backend.h, TensorView and Call need no CUDA, so backends build without a toolkit too.
add_library(karat_views STATIC common/views.cpp common/checks.cpp)
target_include_directories(karat_views PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> PRIVATE .)
target_compile_features(karat_views INTERFACE cxx_std_20)

# A shared library that exports karat_get_backend and nothing else.
function(karat_backend_library name)
  add_library(${name} MODULE ${ARGN})
  target_link_libraries(${name} PRIVATE karat_views)
  target_link_options(${name} PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
  set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET hidden)
endfunction()

if(NOT KARAT_HAVE_CUDA)
  return()
endif()

# A file named sm90_* is for Hopper alone; every other source is portable.
file(GLOB portable_sources CONFIGURE_DEPENDS */*.cu */*.cpp)
file(GLOB hopper_sources CONFIGURE_DEPENDS */sm90_*.cu)
list(FILTER portable_sources EXCLUDE REGEX "/(sm90_[^/]*|emulator/[^/]*|common/views.cpp|common/checks.cpp)$")

# One named sm80_* uses tensor cores, on every GPU. Only nvcc can read it, or what only such kernels call.
file(GLOB mma_sources CONFIGURE_DEPENDS */sm80_*.cu attention/forward.cu attention/backward.cu attention/staging.cu
     attention/merge.cu attention/per_query.cu attention/dbias_blocks.cu)
list(REMOVE_ITEM portable_sources ${mma_sources})

if(NOT SKBUILD) # a wheel has no headers and no CMake package
  add_subdirectory(emulator)
endif()

set(CMAKE_CUDA_FLAGS_RELEASE "-O3 -DNDEBUG")
# The objects carry compressed PTX, which the emulator runs. Only the PTX has line numbers, for its reports.
set(cuda_options --expt-relaxed-constexpr -Xptxas=--warn-on-spills -Xfatbin=-compress-all
                 -lineinfo -Xptxas=--suppress-debug-info)
if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 13) # drivers older than CUDA 12.4 cannot read it
  list(APPEND cuda_options --compress-mode=size)
endif()
if(KARAT_WERROR)
  list(APPEND cuda_options -Werror=all-warnings)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")

add_library(karat_kernels STATIC ${portable_sources} ${mma_sources})
target_include_directories(karat_kernels PRIVATE .)
target_link_libraries(karat_kernels PUBLIC karat_views CUDA::cudart_static)
# The driver compiles the PTX for a GPU that has no machine code here. Unlike 90a, later GPUs can take 90.
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90a-real$" 90 OUTPUT_VARIABLE architectures)
set_target_properties(karat_kernels PROPERTIES CUDA_ARCHITECTURES "${architectures};80-virtual")

if("90a" IN_LIST KARAT_CUDA_ARCHITECTURES)
  add_library(karat_hopper_kernels OBJECT ${hopper_sources})
  target_include_directories(karat_hopper_kernels PRIVATE . include)
  set_target_properties(karat_hopper_kernels PROPERTIES CUDA_ARCHITECTURES 90a)
  target_sources(karat_kernels PRIVATE $<TARGET_OBJECTS:karat_hopper_kernels>)
  target_compile_definitions(karat_kernels PRIVATE KARAT_HOPPER)
endif()

karat_backend_library(karat_cuda backend.cpp)
target_link_libraries(karat_cuda PRIVATE karat_kernels)

# The same objects, on the emulator's runtime.
add_library(karat_emulated_golden INTERFACE)
target_link_libraries(karat_emulated_golden INTERFACE karat_emulated_cuda $<TARGET_FILE:karat_kernels>
                      $<TARGET_FILE:karat_views> karat_views)
add_dependencies(karat_emulated_golden karat_kernels)

karat_backend_library(karat_emulator backend.cpp)
target_compile_definitions(karat_emulator PRIVATE KARAT_EMULATED)
target_link_libraries(karat_emulator PRIVATE karat_emulated_golden)
set_property(TARGET karat_emulator APPEND PROPERTY INSTALL_RPATH $ORIGIN)
