constexpr int computed = 9;
