// Builds a table of rows on the device, and then looks into it from the host to download a row.
#include <cstdio>

struct Row {
    int* values;
    int length;
};

int main() {
    Row rows[4], *table;
    for (Row& row : rows) {
        row.length = 3;
        cudaMalloc(&row.values, row.length * sizeof(int));
    }
    cudaMalloc(&table, sizeof rows); // The buffer.
    cudaMemcpy(table, rows, sizeof rows, cudaMemcpyHostToDevice);

    int values[3];
    cudaMemcpy(values, table[2].values, sizeof values, cudaMemcpyDeviceToHost); // The mistake.
    printf("%d\n", values[0]);
}
