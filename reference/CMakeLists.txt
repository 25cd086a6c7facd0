find_package(Eigen3 3.4 REQUIRED NO_MODULE)
find_package(fmt REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB sources CONFIGURE_DEPENDS core/*.cpp check/*.cpp ops/*.cpp)
add_library(karat_reference STATIC ${sources})
target_include_directories(karat_reference PUBLIC ${PROJECT_SOURCE_DIR})
target_precompile_headers(karat_reference PRIVATE ${KARAT_COMMON_HEADERS})
target_link_libraries(karat_reference PUBLIC fmt::fmt OpenMP::OpenMP_CXX PRIVATE Eigen3::Eigen)

file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/karat_version.h CONTENT
     "#pragma once\n\n#define KARAT_VERSION \"@PROJECT_VERSION@\"\n")
target_include_directories(karat_reference PUBLIC ${PROJECT_BINARY_DIR}/generated)
