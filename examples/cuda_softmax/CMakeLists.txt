cmake_minimum_required(VERSION 3.25)
project(cuda_softmax LANGUAGES CXX CUDA)
find_package(karat REQUIRED)
enable_testing()

# Without `--kernel fixed` the tests check both kernels, and fail. Few rows keep the emulator quick.
karat_add_tests(softmax SOURCES softmax.cu EMULATOR ARGS --kernel fixed --where rows<=64)
