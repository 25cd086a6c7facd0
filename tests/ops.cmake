# A golden and a fuzz test per op and backend, and the corpus per backend. Labels: golden, fuzz or corpus; the op;
# the backend; and gpu for the tests that need one, which are skipped where there is none.
set(KARAT_TEST_FUZZ_CASES 100 CACHE STRING "Fuzz cases per op in ctest")
set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${CMAKE_CURRENT_LIST_DIR}/gpus.cmake)

function(karat_verify_test name backend labels)
  add_test(NAME ${name}.${backend} COMMAND karat verify --backend ${backend} ${ARGN})
  list(APPEND labels ${backend})
  if(NOT backend STREQUAL emulator)
    list(APPEND labels gpu)
    set_tests_properties(${name}.${backend} PROPERTIES RESOURCE_GROUPS gpus:1)
  endif()
  set_tests_properties(${name}.${backend} PROPERTIES LABELS "${labels}" SKIP_RETURN_CODE 77)
endfunction()

set(op_list ${PROJECT_SOURCE_DIR}/reference/ops/list.inc)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${op_list})
file(STRINGS ${op_list} ops REGEX "^KARAT_OP")
list(TRANSFORM ops REPLACE "KARAT_OP\\((.*)\\)" "\\1")

set(emulator_ops ${ops})
set(cuda_ops ${ops})
set(vendor_ops gemm scaled_gemm einsum getrf geqrf)
foreach(backend emulator cuda vendor)
  foreach(op ${${backend}_ops})
    karat_verify_test(golden.${op} ${backend} "golden;${op}" --op ${op} --suite goldens)
    karat_verify_test(fuzz.${op} ${backend} "fuzz;${op}" --op ${op} --suite fuzz --cases ${KARAT_TEST_FUZZ_CASES})
  endforeach()
  karat_verify_test(corpus ${backend} corpus --suite corpus)
endforeach()

# A new thread starts on GPU 0, so this test asks for no other.
karat_backend_library(new_threads kernels/new_threads.cpp)
target_link_libraries(new_threads PRIVATE ${CMAKE_DL_LIBS})
add_test(NAME kernels.new_threads COMMAND karat verify --backend $<TARGET_FILE:new_threads> --suite fuzz --cases 40)
set_tests_properties(kernels.new_threads PROPERTIES LABELS "kernels;gpu" SKIP_RETURN_CODE 77)

add_test(NAME golden.check COMMAND karat golden check)
set_tests_properties(golden.check PROPERTIES LABELS golden)
