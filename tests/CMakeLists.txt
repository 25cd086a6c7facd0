find_package(GTest REQUIRED)
include(GoogleTest)

# One GoogleTest program from the *_test.cpp files of a folder; `folder` is also its ctest label.
function(karat_unit_tests folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*_test.cpp)
  if(NOT sources)
    return()
  endif()
  add_executable(${folder}_tests ${sources})
  target_link_libraries(${folder}_tests PRIVATE GTest::gtest_main GTest::gmock ${ARGN})
  target_compile_options(${folder}_tests PRIVATE -O0) # tests spend their time in the libraries
  set_target_properties(${folder}_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  gtest_discover_tests(${folder}_tests TEST_PREFIX ${folder}. DISCOVERY_MODE PRE_TEST PROPERTIES LABELS ${folder})
endfunction()

find_package(rapidcheck REQUIRED)
karat_unit_tests(reference karat_reference rapidcheck)
if(KARAT_HAVE_CUDA)
  target_compile_definitions(reference_tests PRIVATE KARAT_HAVE_CUDA)
  target_link_libraries(reference_tests PRIVATE CUDA::toolkit)
endif()
karat_unit_tests(golden karat_golden)

include(python.cmake)
