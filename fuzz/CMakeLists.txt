find_path(RAPIDCHECK_INCLUDE_DIR rapidcheck.h REQUIRED)
find_library(RAPIDCHECK_LIBRARY rapidcheck REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(karat_fuzz STATIC ${sources})
target_include_directories(karat_fuzz SYSTEM PRIVATE ${RAPIDCHECK_INCLUDE_DIR})
target_precompile_headers(karat_fuzz REUSE_FROM karat_reference)
target_link_libraries(karat_fuzz PUBLIC karat_reference PRIVATE ${RAPIDCHECK_LIBRARY})
