# The engine that executes PTX. It needs no CUDA toolkit, and one copy serves a whole process.
find_package(fmt REQUIRED)
find_library(KARAT_ZSTD zstd REQUIRED)
find_library(KARAT_LZ4 lz4 REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS *.cpp ptx/*.cpp decode/*.cpp instructions/*.cpp machine/*.cpp races/*.cpp)
add_library(karat_ptx SHARED ${sources})
target_include_directories(karat_ptx PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
target_link_libraries(karat_ptx PRIVATE fmt::fmt ${KARAT_ZSTD} ${KARAT_LZ4})
# Loops over a warp's lanes have to vectorise. Registers and memory are read as whatever type an instruction names.
target_compile_options(karat_ptx PRIVATE -ftree-vectorize "$<$<CXX_COMPILER_ID:GNU>:-fvect-cost-model=dynamic;-fpeel-loops>"
                       -fno-math-errno -fno-trapping-math -fno-strict-aliasing)
target_link_options(karat_ptx PRIVATE LINKER:-Bsymbolic LINKER:--no-undefined)

if(NOT KARAT_HAVE_CUDA)
  return()
endif()

find_path(KARAT_CUBLAS_INCLUDE_DIR cublas_api.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
list(GET CUDAToolkit_INCLUDE_DIRS 0 toolkit)
file(GLOB headers ${toolkit}/cuda_runtime_api.h ${toolkit}/cuda.h ${toolkit}/cuda_profiler_api.h
     ${KARAT_CUBLAS_INCLUDE_DIR}/cublas_api.h ${KARAT_CUBLAS_INCLUDE_DIR}/cublasLt.h)
set(functions)
foreach(header ${headers})
  file(READ ${header} text)
  string(REGEX MATCHALL "API[ \n]+cu(da|blas)?[A-Z][A-Za-z0-9_]*|cu(da)?[A-Z][A-Za-z0-9]*_v[0-9]+[\n)]" found "${text}")
  list(APPEND functions ${found})
endforeach()
list(TRANSFORM functions REPLACE "^(API[ \n]+)?([A-Za-z0-9_]+).?$" "KARAT_STUB(\\2)\n")
list(REMOVE_DUPLICATES functions)
list(JOIN functions "" functions)
file(CONFIGURE OUTPUT generated/cuda_functions.inc CONTENT "${functions}")

# The stand-in for the CUDA runtime. Its functions stay hidden, as a process may have the real ones too.
file(GLOB sources CONFIGURE_DEPENDS runtime/*.cpp)
add_library(karat_stand_in STATIC ${sources})
set_target_properties(karat_stand_in PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_include_directories(karat_stand_in PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated ${PROJECT_SOURCE_DIR}/kernels/include)
target_include_directories(karat_stand_in SYSTEM PUBLIC "$<BUILD_INTERFACE:${CUDAToolkit_INCLUDE_DIRS}>")
target_link_libraries(karat_stand_in PUBLIC karat_ptx)

# Link this first, in place of cudart. All of it goes in, so that no stub stands for a function that it has.
add_library(karat_emulated_cuda INTERFACE)
target_link_libraries(karat_emulated_cuda INTERFACE $<LINK_LIBRARY:WHOLE_ARCHIVE,karat_stand_in>)
