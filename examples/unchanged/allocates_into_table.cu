// Allocates a table on the device, and then a row for each of its entries.
#include <cstdio>

struct Row {
    int* values;
    int length;
};

int main() {
    Row* table;
    cudaMalloc(&table, 4 * sizeof(Row)); // The buffer.
    for (int i = 0; i < 4; ++i)
        cudaMalloc(&table[i].values, 3 * sizeof(int)); // The mistake.
    puts("allocated");
}
