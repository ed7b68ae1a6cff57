constexpr int lib_sibling = 8;
