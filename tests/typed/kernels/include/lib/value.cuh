#pragma once
#include "sibling.cuh"
constexpr int lib_value = 7;
