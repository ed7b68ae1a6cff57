constexpr int backend = -10;
