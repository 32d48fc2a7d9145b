# What the library is built from. pyproject.toml asks for the same wheels.
include(${CMAKE_CURRENT_LIST_DIR}/Headers.cmake)

# Fails with advice, where find_package would list the names of config files.
macro(sluice_require_package package advice)
  find_package(${package} QUIET ${ARGN})
  if(NOT ${package}_FOUND)
    message(FATAL_ERROR "Sluice needs ${package}. ${advice}.")
  endif()
endmacro()

find_package(Threads REQUIRED)
sluice_require_package(OpenMP "It comes with g++; for clang++, install libomp-dev" COMPONENTS CXX)

set(python_packages "")
if(SLUICE_BUILD_PYTHON)
  sluice_require_package(Python "Install Python 3.10 or newer with its headers (python3-dev)" 3.10
                         COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import nanobind; print(nanobind.__path__[0])"
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  sluice_require_package(nanobind "Run: ${Python_EXECUTABLE} -m pip install nanobind" CONFIG)
  # pip gives each build's packages a new path, which would defeat compiler caches.
  set(python_packages ${PROJECT_BINARY_DIR}/python_packages)
  cmake_path(GET nanobind_ROOT PARENT_PATH site_packages)
  file(CREATE_LINK ${site_packages} ${python_packages} SYMBOLIC)
  set(NB_DIR ${python_packages}/nanobind)
endif()

set(chosen_cuda ${SLUICE_CUDA_ROOT})
set(usual_cuda ${PROJECT_SOURCE_DIR}/.deps/cuda/nvidia/cu13 $ENV{CUDA_HOME} $ENV{CUDA_PATH}
               /usr/local/cuda)
list(TRANSFORM chosen_cuda APPEND /include)
list(TRANSFORM usual_cuda APPEND /include)
sluice_find_headers(
  cuda_include
  FILES cuda.h nvrtc.h nvtx3/nvToolsExt.h
  MATCHING "^#define CUDA_VERSION 13[0-9][0-9][0-9]"
  FIRST ${chosen_cuda}
  HINTS ${usual_cuda}
  WHEELS nvidia-cuda-runtime==13.0.* nvidia-cuda-nvrtc==13.0.* nvidia-nvtx==13.0.*
         nvidia-cuda-crt==13.0.* nvidia-cuda-cccl==13.0.*
  IN_WHEELS nvidia/cu13/include
  ADVICE "Install the CUDA 13 toolkit, or set SLUICE_CUDA_ROOT to where it is")
cmake_path(GET cuda_include PARENT_PATH cuda_root)
set(cuda_library_dir ${cuda_root}/lib)
if(SKBUILD)
  set(cuda_library_dir "") # A wheel outlives the folders of its build.
elseif(EXISTS ${cuda_root}/lib64)
  set(cuda_library_dir ${cuda_root}/lib64)
endif()

sluice_find_headers(
  json_include
  FILES nlohmann/json.hpp
  MATCHING "version 3\\.[1-9][0-9]"
  WHEELS nlohmann-json==3.12.*
  IN_WHEELS nlohmann_json/include
  ADVICE "Install nlohmann-json 3.10 or newer (nlohmann-json3-dev)")
