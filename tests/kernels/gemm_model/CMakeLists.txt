# The emulator's backend, with model.cpp in place of the products' Hopper pipeline.
set(kernels ${PROJECT_SOURCE_DIR}/kernels)
karat_backend_library(gemm_model model.cpp ${kernels}/backend.cpp ${kernels}/gemm/gemm.cpp)
target_compile_definitions(gemm_model PRIVATE KARAT_HOPPER)
target_link_libraries(gemm_model PRIVATE karat_emulated_kernels)

foreach(op gemm scaled_gemm grouped_gemm scaled_grouped_gemm einsum scaled_einsum hc_prenorm_gemm)
  add_test(NAME kernels.plan.${op}
           COMMAND karat verify --backend $<TARGET_FILE:gemm_model> --op ${op} --kernel hopper* --suite fuzz --cases 60)
  set_tests_properties(kernels.plan.${op} PROPERTIES LABELS "kernels;${op}")
endforeach()
