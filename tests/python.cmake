# One ctest test per pytest file, with the label `python`. Each is skipped where its packages are missing.
file(GLOB pytest_files CONFIGURE_DEPENDS python/test_*.py python/*_test.py)
foreach(file ${pytest_files})
  cmake_path(GET file STEM name)
  add_test(NAME python.${name} COMMAND ${PROJECT_SOURCE_DIR}/scripts/pytest -q ${file})
  set_tests_properties(python.${name} PROPERTIES LABELS python SKIP_RETURN_CODE 77
                                                 ENVIRONMENT KARAT=${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/karat)
endforeach()
