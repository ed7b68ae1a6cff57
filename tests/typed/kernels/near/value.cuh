#pragma once
constexpr int near_value = 6;
