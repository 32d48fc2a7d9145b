# A user's project. It fetches Sluice if given a repository, and else finds an installed one.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

if(REPOSITORY)
  include(FetchContent)
  FetchContent_Declare(sluice GIT_REPOSITORY ${REPOSITORY} GIT_TAG main)
  FetchContent_MakeAvailable(sluice)
else()
  find_package(sluice 0.1 REQUIRED)
endif()

add_executable(consumer consumer.cpp)
target_compile_options(consumer PRIVATE -Wall -Werror)
target_link_libraries(consumer PRIVATE sluice::sluice)
