# Finds third-party headers: among a Python build's packages, on the system, or else in wheels that
# pip downloads. Nothing of these packages is linked.
option(SLUICE_DOWNLOAD "Download missing headers with pip" ON)
set(SLUICE_DOWNLOAD_DIR ${PROJECT_BINARY_DIR}/downloads CACHE PATH "Where pip puts them")
set(SLUICE_CUDA_ROOT "" CACHE PATH "A CUDA 13 toolkit, or nvidia/cu13 of NVIDIA's wheels")

# Sets `result` to the include folder that has every one of FILES, the first of them with a line
# like MATCHING. WHEELS are the requirements that supply them, in the folder IN_WHEELS.
function(sluice_find_headers result)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "MATCHING;IN_WHEELS;ADVICE" "FILES;WHEELS;FIRST;HINTS")
  list(GET arg_FILES 0 header)
  list(GET arg_WHEELS 0 wheel)
  string(REGEX MATCH "^[a-z-]+" wheel ${wheel})
  set(downloads ${SLUICE_DOWNLOAD_DIR}/${wheel})
  list(TRANSFORM python_packages APPEND /${arg_IN_WHEELS})

  find_path(system ${header} NO_CACHE)
  foreach(folder IN LISTS arg_FIRST python_packages arg_HINTS system)
    sluice_has_headers(found ${folder})
    if(found)
      set(${result} ${folder} PARENT_SCOPE)
      return()
    endif()
  endforeach()

  sluice_has_headers(found ${downloads}/${arg_IN_WHEELS})
  if(NOT found AND SLUICE_DOWNLOAD)
    sluice_download(${downloads} ${arg_WHEELS})
    sluice_has_headers(found ${downloads}/${arg_IN_WHEELS})
  endif()
  if(NOT found)
    list(JOIN arg_FILES ", " files)
    message(FATAL_ERROR "Sluice needs ${files}. ${arg_ADVICE}. Or let it download them, which "
                        "needs Python with pip, a package index and SLUICE_DOWNLOAD=ON.")
  endif()
  set(${result} ${downloads}/${arg_IN_WHEELS} PARENT_SCOPE)
endfunction()

# Tests one folder against the arguments of the sluice_find_headers that calls it.
function(sluice_has_headers result folder)
  set(${result} FALSE PARENT_SCOPE)
  if(folder IN_LIST CMAKE_IGNORE_PATH)
    return()
  endif()
  foreach(file IN LISTS arg_FILES)
    if(NOT EXISTS ${folder}/${file})
      return()
    endif()
  endforeach()
  file(STRINGS ${folder}/${header} line REGEX "${arg_MATCHING}" LIMIT_COUNT 1)
  if(line)
    set(${result} TRUE PARENT_SCOPE)
  endif()
endfunction()

function(sluice_download folder)
  find_package(Python COMPONENTS Interpreter QUIET)
  if(Python_Interpreter_FOUND)
    list(JOIN ARGN " " wheels)
    message(STATUS "Downloading ${wheels} into ${folder}")
    execute_process(COMMAND ${Python_EXECUTABLE} -m pip install --quiet --no-deps --no-compile
                            --only-binary :all: --upgrade --target ${folder} ${ARGN})
  endif()
endfunction()
