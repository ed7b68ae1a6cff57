// A kernel allocates its own rows, and the host tries to download one.
#include <cstdio>
#include <cstdlib>

__global__ void make_rows(int** table) {
    const int row = threadIdx.x;
    table[row] = (int*)malloc(3 * sizeof(int));
    for (int i = 0; i < 3; ++i) table[row][i] = 10 * row + i;
}

int main() {
    int **table, *rows[4], values[3] = {};
    cudaMalloc(&table, sizeof rows);
    make_rows<<<1, 4>>>(table);
    cudaMemcpy(rows, table, sizeof rows, cudaMemcpyDeviceToHost);
    cudaMemcpy(values, rows[2], sizeof values, cudaMemcpyDeviceToHost); // The mistake.
    printf("%d %d %d\n", values[0], values[1], values[2]);
    cudaFree(table);
}
