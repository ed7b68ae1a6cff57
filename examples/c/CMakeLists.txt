# Builds two_wrappers.c against an installed devsession: cmake -B build -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.16)
project(two_wrappers C)

find_package(PkgConfig REQUIRED)
pkg_check_modules(devsession REQUIRED IMPORTED_TARGET devsession)

add_executable(two_wrappers two_wrappers.c)
target_link_libraries(two_wrappers PRIVATE PkgConfig::devsession)
