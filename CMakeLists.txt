cmake_minimum_required(VERSION 3.22)
project(sluice VERSION 0.1.0 LANGUAGES CXX)

option(SLUICE_BUILD_TOOLS "Build the command line and the examples" ${PROJECT_IS_TOP_LEVEL})
option(SLUICE_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(SLUICE_BUILD_PYTHON "Build the Python package" OFF)
option(SLUICE_INSTALL "Install the library and its CMake package" ${PROJECT_IS_TOP_LEVEL})
set(SLUICE_SANITIZE "" CACHE STRING "Value for -fsanitize=, such as address,undefined")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
# Quantisers must round the same way on every processor.
add_compile_options(-Wall -Wextra -Werror=switch -Wno-missing-field-initializers -ffp-contract=off)
if(SLUICE_SANITIZE)
  add_compile_options(-O1 -fsanitize=${SLUICE_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${SLUICE_SANITIZE})
endif()

include(cmake/Dependencies.cmake)
include(cmake/Unity.cmake)

file(GLOB_RECURSE kernel_headers CONFIGURE_DEPENDS src/*.cuh)
set(embedded ${PROJECT_BINARY_DIR}/embedded_headers.cpp)
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/src -DOUTPUT=${embedded} -P
          ${PROJECT_SOURCE_DIR}/cmake/EmbedHeaders.cmake
  DEPENDS ${kernel_headers} cmake/EmbedHeaders.cmake
  VERBATIM)

# What code that reaches into src/ needs: the library itself, the benchmarks and the tests.
add_library(sluice_internals INTERFACE)
target_include_directories(sluice_internals INTERFACE src)
target_include_directories(sluice_internals SYSTEM INTERFACE ${cuda_include} ${json_include})

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.cpp)
add_library(sluice STATIC ${library_sources} ${embedded})
add_library(sluice::sluice ALIAS sluice)
target_compile_features(sluice PUBLIC cxx_std_20)
target_include_directories(sluice PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(sluice PRIVATE $<BUILD_INTERFACE:sluice_internals> OpenMP::OpenMP_CXX
                                     Threads::Threads ${CMAKE_DL_LIBS})
set_source_files_properties(
  src/runtime/library.cpp PROPERTIES COMPILE_DEFINITIONS
                                     SLUICE_BUILD_CUDA_LIBRARY_DIR="${cuda_library_dir}")
sluice_unite_by_folder(sluice)

if(SLUICE_BUILD_TOOLS)
  sluice_require_package(CLI11 "Install it (libcli11-dev), or pass -DSLUICE_BUILD_TOOLS=OFF")
  # The example decoder, which `sluice bench step` also times.
  file(GLOB decoder_sources CONFIGURE_DEPENDS examples/decoder/*.cpp)
  list(FILTER decoder_sources EXCLUDE REGEX "/main\\.cpp$")
  add_library(decoder STATIC ${decoder_sources})
  target_include_directories(decoder SYSTEM PRIVATE ${json_include})
  target_link_libraries(decoder PUBLIC sluice)
  sluice_unite_by_folder(decoder)
  add_executable(example_decoder examples/decoder/main.cpp)
  target_link_libraries(example_decoder PRIVATE decoder CLI11::CLI11)

  file(GLOB bench_sources CONFIGURE_DEPENDS bench/*.cpp)
  file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cpp)
  add_executable(sluice_cli ${cli_sources} ${bench_sources})
  target_include_directories(sluice_cli PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_definitions(sluice_cli PRIVATE SLUICE_VERSION="${PROJECT_VERSION}")
  set_target_properties(sluice_cli PROPERTIES OUTPUT_NAME sluice)
  target_link_libraries(sluice_cli PRIVATE decoder sluice sluice_internals CLI11::CLI11)
  sluice_unite_by_folder(sluice_cli)

  file(GLOB examples CONFIGURE_DEPENDS examples/*.cpp)
  foreach(source IN LISTS examples)
    cmake_path(GET source STEM example)
    add_executable(example_${example} ${source})
    target_link_libraries(example_${example} PRIVATE sluice)
  endforeach()
endif()

if(SLUICE_BUILD_TESTS)
  sluice_require_package(GTest "Install it (libgmock-dev), or pass -DSLUICE_BUILD_TESTS=OFF")
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/*.cpp)
  list(FILTER test_sources EXCLUDE REGEX "/tests/package/[^/]*$")
  if(SLUICE_SANITIZE STREQUAL thread)  # These have no test of callers' threads, and build slowly.
    list(FILTER test_sources EXCLUDE REGEX "/tests/(differential|docs|formats|ops|plan)/")
  endif()
  add_executable(sluice_tests ${test_sources} bench/fit.cpp)
  target_include_directories(sluice_tests PRIVATE . tests ${PROJECT_BINARY_DIR}/doc_examples)
  # Now, since the compiler must find them; and again whenever a page changes.
  execute_process(
    COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DOUTPUT=${PROJECT_BINARY_DIR}/doc_examples
            -P ${PROJECT_SOURCE_DIR}/cmake/DocExamples.cmake COMMAND_ERROR_IS_FATAL ANY)
  file(GLOB pages CONFIGURE_DEPENDS README.md docs/*.md)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pages})
  # Optimising test bodies costs more time than it saves.
  target_compile_options(sluice_tests PRIVATE -O0)
  target_link_libraries(sluice_tests PRIVATE sluice sluice_internals GTest::gmock_main)
  sluice_unite_by_folder(sluice_tests)
endif()

if(SLUICE_BUILD_PYTHON)
  add_subdirectory(python)
endif()

if(SLUICE_INSTALL)
  include(cmake/Install.cmake)
endif()
