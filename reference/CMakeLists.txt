find_package(Eigen3 3.4 REQUIRED NO_MODULE)
find_package(fmt REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB sources CONFIGURE_DEPENDS core/*.cpp model/*.cpp ops/*.cpp ops/*/*.cpp check/*.cpp infer/*.cpp)
add_library(karat_reference STATIC ${sources})
target_include_directories(karat_reference PUBLIC ${PROJECT_SOURCE_DIR})
target_precompile_headers(karat_reference PRIVATE ${KARAT_COMMON_HEADERS})
target_link_libraries(karat_reference PUBLIC fmt::fmt OpenMP::OpenMP_CXX PRIVATE Eigen3::Eigen)

# The product's inner loops again, for the CPUs that turn out to have AVX-512.
if(KARAT_AVX2)
  add_library(karat_avx512_product OBJECT model/multiply_tile.cpp)
  target_include_directories(karat_avx512_product PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(karat_avx512_product PRIVATE Eigen3::Eigen)
  target_compile_definitions(karat_avx512_product PRIVATE Eigen=EigenAvx512 multiply_tile=multiply_tile_avx512)
  # GCC 12 finds uninitialised values in its own intrinsics (GCC bug 105593).
  target_compile_options(karat_avx512_product PRIVATE -O2 -mavx512f -Wno-uninitialized
                         $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  target_sources(karat_reference PRIVATE $<TARGET_OBJECTS:karat_avx512_product>)
  set_source_files_properties(model/multiply.cpp PROPERTIES COMPILE_DEFINITIONS KARAT_HAVE_AVX512
                                                          SKIP_PRECOMPILE_HEADERS ON)
endif()

file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/karat_version.h CONTENT
     "#pragma once\n\n#define KARAT_VERSION \"@PROJECT_VERSION@\"\n")
target_include_directories(karat_reference PUBLIC ${PROJECT_BINARY_DIR}/generated)
