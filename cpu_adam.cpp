// AdamW in one pass over memory: read the gradient, scale it, update m, v and the weight, write them back.
// Plain C++ that the compiler vectorises. An element's result depends on neither the threads nor the chunking.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <system_error>
#include <thread>
#include <vector>

namespace {

constexpr int64_t CHUNK = 1 << 18;  // elements that a thread takes at a time

// The clip's scale and both bias corrections are folded in: on few cores, arithmetic limits the loop as memory does.
struct Rule {
    float beta1, into_m, beta2, into_v, step_size, eps, keep;
};

template <class To, class From>
inline To bits_as(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

inline float adamw(const Rule r, float w, float g, float& m, float& v) {
    const float h = r.into_v * g, m1 = r.beta1 * m + r.into_m * g, v1 = r.beta2 * v + h * h;
    // The moments of an unused row would decay into subnormals and stay there, which many CPUs compute slowly.
    m = std::fabs(m1) < 1e-30f ? 0.0f : m1;
    v = v1 < 1e-36f ? 0.0f : v1;
    return w * r.keep - r.step_size * m1 / (std::sqrt(v1) + r.eps);
}

void plain(const Rule r, int64_t n, float* __restrict w, const float* __restrict g, float* __restrict m,
           float* __restrict v) {
    for (int64_t i = 0; i < n; i++) w[i] = adamw(r, w[i], g[i], m[i], v[i]);
}

// The fp32 weight's bits are (hi << 16) + lo, where hi is the nearest bf16 and lo is signed. g is bf16.
void split(const Rule r, int64_t n, uint16_t* __restrict hi, int16_t* __restrict lo, const uint16_t* __restrict g,
           float* __restrict m, float* __restrict v) {
    for (int64_t i = 0; i < n; i++) {
        const float w = bits_as<float>((uint32_t(hi[i]) << 16) + uint32_t(int32_t(lo[i])));
        const uint32_t b = bits_as<uint32_t>(adamw(r, w, bits_as<float>(uint32_t(g[i]) << 16), m[i], v[i]));
        hi[i] = uint16_t((b + 0x8000) >> 16);
        lo[i] = int16_t(b);
    }
}

}  // namespace

// With lo null, weight and grad are fp32. step counts from 1.
extern "C" void adamw_step(void* weight, int16_t* lo, const void* grad, float* m, float* v, int64_t n, int64_t step,
                           int64_t threads, double scale, double lr, double beta1, double beta2, double eps,
                           double weight_decay) {
    const double bias1 = 1 - std::pow(beta1, step), bias2 = std::sqrt(1 - std::pow(beta2, step));
    const Rule r{float(beta1), float(scale * (1 - beta1)), float(beta2), float(scale * std::sqrt(1 - beta2)),
                 float(lr * bias2 / bias1), float(eps * bias2), float(1 - lr * weight_decay)};
    std::atomic<int64_t> next{0};
    const auto work = [&] {
        for (int64_t a; (a = next.fetch_add(CHUNK)) < n;) {
            const int64_t size = std::min(CHUNK, n - a);
            if (lo)
                split(r, size, static_cast<uint16_t*>(weight) + a, lo + a, static_cast<const uint16_t*>(grad) + a, m + a, v + a);
            else
                plain(r, size, static_cast<float*>(weight) + a, static_cast<const float*>(grad) + a, m + a, v + a);
        }
    };
    std::vector<std::thread> helpers;
    try {
        for (int64_t t = 1; t < threads && t * CHUNK < n; t++) helpers.emplace_back(work);
    } catch (const std::system_error&) {  // the system allows no more threads: those there are take all the chunks
    }
    work();
    for (auto& helper : helpers) helper.join();
}
