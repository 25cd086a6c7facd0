# One ctest test per pytest file, with the label `python`, and `torch` if it speaks of PyTorch or Triton. It counts as
# skipped if all its tests are.
file(GLOB pytest_files CONFIGURE_DEPENDS python/test_*.py python/*_test.py)
foreach(file ${pytest_files})
  cmake_path(GET file STEM name)
  add_test(NAME python.${name} COMMAND ${PROJECT_SOURCE_DIR}/scripts/pytest -q ${file})
  set(labels python)
  file(STRINGS ${file} mentions REGEX "torch|triton" LIMIT_COUNT 1)
  if(mentions)
    list(APPEND labels torch)
  endif()
  set_tests_properties(python.${name} PROPERTIES LABELS "${labels}" SKIP_RETURN_CODE 77
                                                 ENVIRONMENT KARAT=${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/karat)
endforeach()
