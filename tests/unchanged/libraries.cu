// Correct use of Thrust and cuBLAS, with copies that are large enough to be staged.
#include <cublas_v2.h>
#include <numeric>
#include <thrust/device_vector.h>
#include <thrust/sort.h>
#include <vector>

int main() {
    std::vector<float> values(1 << 24), back(values.size());
    std::iota(values.rbegin(), values.rend(), 0);
    cublasHandle_t blas;
    if (cublasCreate(&blas)) return 1;
    for (int round = 0; round < 4; ++round) {
        thrust::device_vector<float> data(values.begin(), values.end()), product(256 * 256);
        thrust::sort(data.begin(), data.end());
        float *const raw = data.data().get(), two = 2, zero = 0;
        if (cublasSscal(blas, data.size(), &two, raw, 1)) return 2;
        if (cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_N, 256, 256, 1, &two, raw, 256, raw, 1, &zero, product.data().get(), 256)) return 3;
        if (cublasGetVector(data.size(), sizeof(float), raw, 1, back.data(), 1) || product[2 * 256 + 3] != 48) return 4;
        for (size_t at = 0; at < back.size(); ++at)
            if (back[at] != 2.0f * at) return 5;
    }
    return cublasDestroy(blas);
}
