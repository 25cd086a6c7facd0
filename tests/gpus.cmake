# ctest reads this file each time it runs. It describes the visible GPUs as the resource `gpus`, so that ctest -j
# spreads the tests that ask for one over all of them. ctest's --resource-spec-file overrides it.
set(tests_per_gpu 4)

execute_process(COMMAND nvidia-smi --query-gpu=index,compute_mode --format=csv,noheader
                OUTPUT_VARIABLE listing RESULT_VARIABLE status ERROR_QUIET)
if(NOT status EQUAL 0)
  return()
endif()
if(listing MATCHES Exclusive)
  set(tests_per_gpu 1) # in that compute mode a second process cannot open the GPU
endif()
string(REGEX MATCHALL "[^\n]+" gpus "${listing}")
if(DEFINED ENV{CUDA_VISIBLE_DEVICES})
  string(REGEX MATCHALL "[^,]+" gpus "$ENV{CUDA_VISIBLE_DEVICES}")
endif()

set(entries)
foreach(gpu ${gpus})
  list(LENGTH entries ordinal) # CUDA numbers the visible GPUs from 0
  list(APPEND entries "{\"id\": \"${ordinal}\", \"slots\": ${tests_per_gpu}}")
endforeach()
if(entries)
  list(JOIN entries ", " entries)
  execute_process(COMMAND pwd OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE) # ctest has no variable for it
  set(CTEST_RESOURCE_SPEC_FILE ${folder}/gpus.json)
  file(WRITE ${CTEST_RESOURCE_SPEC_FILE} "{\"version\": {\"major\": 1, \"minor\": 0}, \"local\": [{\"gpus\": [${entries}]}]}\n")
endif()
