find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(Threads REQUIRED)

# The worker links none of the checker, so a kernel never shares a process with expected values.
file(GLOB worker_sources CONFIGURE_DEPENDS harness/worker/*.cpp)
add_executable(karat-worker ${worker_sources})
target_include_directories(karat-worker PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/kernels/include)
target_link_libraries(karat-worker PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

file(GLOB harness_sources CONFIGURE_DEPENDS harness/*.cpp)
add_library(karat_harness STATIC ${harness_sources})
target_include_directories(karat_harness PUBLIC ${PROJECT_SOURCE_DIR}/kernels/include)
target_link_libraries(karat_harness PUBLIC karat_reference)
add_dependencies(karat_harness karat-worker)

file(GLOB runner_sources CONFIGURE_DEPENDS runner/*.cpp)
add_library(karat_runner STATIC ${runner_sources})
target_link_libraries(karat_runner PUBLIC karat_harness karat_golden karat_fuzz PRIVATE nlohmann_json::nlohmann_json)

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cpp)
add_executable(karat ${cli_sources})
target_link_libraries(karat PRIVATE karat_runner CLI11::CLI11)
# These take long to optimise and no time to run.
set_source_files_properties(cli/main.cpp runner/json.cpp PROPERTIES COMPILE_OPTIONS -O0)

# The program finds its data beside itself.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/karat)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/golden/data ${PROJECT_BINARY_DIR}/share/karat/goldens SYMBOLIC)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/fuzz/corpus ${PROJECT_BINARY_DIR}/share/karat/corpus SYMBOLIC)

if(KARAT_HAVE_CUDA)
  file(GLOB peer_sources CONFIGURE_DEPENDS peers/*.cpp)
  karat_backend_library(karat_vendor ${peer_sources})
  target_include_directories(karat_vendor PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(karat_vendor PRIVATE CUDA::cublas CUDA::cublasLt CUDA::cudart_static)
endif()
