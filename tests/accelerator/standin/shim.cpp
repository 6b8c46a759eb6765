// What torch asks of a device in C++: a guard, allocators, generators and the choice of an attention kernel.
// The device's memory is the host's under another label. Everything that can be Python is.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/CPUAllocator.h>

#include <cstring>
#include <map>
#include <mutex>

namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr int kMostDevices = 16;
constexpr size_t kMostPoisoned = 64 << 20;

c10::DeviceType kind;
DeviceIndex count;
thread_local DeviceIndex current = 0;
thread_local c10::StreamId streams[kMostDevices] = {};
std::atomic<int64_t> handles{0}, used[kMostDevices], peak[kMostDevices];

// Streams and events are kept in Python. The answer is an error's text, or null.
const char* (*listener)(const char* what, int64_t first, int64_t second, double* result);

double tell(const char* what, int64_t first = 0, int64_t second = 0) {
  double result = 0;
  const char* error = listener(what, first, second, &result);
  TORCH_CHECK(!error, error);
  return result;
}

DeviceIndex index_of(Device device) { return device.has_index() ? device.index() : current; }

// Keeps the host's memory alive, and counts it as a device's.
struct Lease {
  c10::Storage host;
  DeviceIndex index;
  int64_t bytes;
  ~Lease() { used[index] -= bytes; }
};

c10::DataPtr lease(const c10::Storage& source, Device device) {
  DeviceIndex index = device.is_cpu() ? 0 : device.index();
  int64_t bytes = device.is_cpu() ? 0 : source.nbytes(), now = used[index] += bytes;
  if (now > peak[index]) peak[index] = now;
  auto release = [](void* context) { delete static_cast<Lease*>(context); };
  return {const_cast<void*>(source.data()), new Lease{source, index, bytes}, release, device};
}

// Bytes that read as NaN in every float, and as -1 in every integer.
void poison(void* data, size_t bytes) {
  if (data) std::memset(data, 0xFF, std::min(bytes, kMostPoisoned));
}

struct Memory : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    c10::Storage host(c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator());
    poison(host.mutable_data(), bytes);
    return lease(host, Device(kind, current));
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
} memory;

std::mutex pinned_lock;
auto& pinned_sizes = *new std::map<const char*, size_t>;

struct Pinned : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = std::aligned_alloc(64, (bytes / 64 + 1) * 64);
    poison(data, bytes);
    std::lock_guard<std::mutex> hold(pinned_lock);
    pinned_sizes[static_cast<char*>(data)] = bytes;
    auto release = [](void* data) {
      std::lock_guard<std::mutex> hold(pinned_lock);
      pinned_sizes.erase(static_cast<char*>(data));
      std::free(data);
    };
    return {data, data, release, Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
} pinned;

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kind; }
  DeviceIndex deviceCount() const noexcept override { return count; }
  Device getDevice() const override { return Device(kind, current); }
  void uncheckedSetDevice(Device device) const noexcept override { current = index_of(device); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device old = getDevice();
    setDevice(device);
    return old;
  }

  Stream stream(Device on, int64_t id) const { return Stream(Stream::UNSAFE, Device(kind, index_of(on)), id); }
  Stream getStream(Device on) const override { return stream(on, streams[index_of(on)]); }
  Stream getDefaultStream(Device on) const override { return stream(on, 0); }
  Stream getNewStream(Device on, int) const override { return stream(on, ++handles); }
  Stream getStreamFromGlobalPool(Device on, bool) const override { return stream(on, ++handles); }
  Stream exchangeStream(Stream next) const override {
    Stream old = getStream(next.device());
    streams[next.device_index()] = next.id();
    return old;
  }
  bool queryStream(const Stream& on) const override { return tell("query_stream", on.id()); }
  void synchronizeStream(const Stream& on) const override { tell("synchronize_stream", on.id()); }
  void synchronizeDevice(const DeviceIndex) const override { tell("synchronize_device"); }
  // Not marked as an override, since older versions of torch lack it.
  virtual bool isStreamCapturing(const Stream& on) const { return tell("is_capturing", on.id()); }

  static int64_t id(void* event) { return reinterpret_cast<int64_t>(event); }
  void record(void** event, const Stream& on, const DeviceIndex, const c10::EventFlag) const override {
    if (!*event) *event = reinterpret_cast<void*>(++handles);
    tell("record_event", id(*event), on.id());
  }
  void block(void* event, const Stream& on) const override { tell("wait_event", id(event), on.id()); }
  bool queryEvent(void* event) const override { return tell("query_event", id(event)); }
  void synchronizeEvent(void* event) const override { tell("synchronize_event", id(event)); }
  double elapsedTime(void* start, void* end, const DeviceIndex) const override {
    return tell("elapsed_time", id(start), id(end));
  }
} guard;

struct Generator : at::CPUGeneratorImpl {
  explicit Generator(DeviceIndex index) { device_ = Device(kind, index); }
};

template <class Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return count > 0; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return count; }
  DeviceIndex getCurrentDevice() const override { return current; }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<Generator>(index); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard<std::mutex> hold(pinned_lock);
    auto after = pinned_sizes.upper_bound(static_cast<const char*>(data));
    return after != pinned_sizes.begin() && data <= std::prev(after)->first + std::prev(after)->second;
  }
};

struct CudaHooks : Hooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override { return count > 0; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &memory; }
  std::string showConfig() const override { return "  - a stand-in for CUDA\n"; }
};

// The conditions of CUDA's flash and memory-efficient kernels. cuDNN's kernel is left out.
int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const std::optional<at::Tensor>& mask, double, bool is_causal, std::optional<double>,
                         bool) {
  auto choice = [](at::SDPBackend backend) { return static_cast<int64_t>(backend); };
  for (const at::Tensor* each : {&query, &key, &value}) {
    if (each->dim() != 4 || each->sym_numel() == 0 || each->sym_size(0) != query.sym_size(0) ||
        each->scalar_type() == at::kDouble || (each->sym_stride(3) != 1 && each->sym_size(3) != 1))
      return choice(at::SDPBackend::math);
  }
  if (kind != c10::kCUDA) return choice(at::SDPBackend::overrideable);
  bool is_half = query.scalar_type() != at::kFloat;
  auto width = query.sym_size(3);
  if (at::globalContext().userEnabledFlashSDP() && is_half && !(mask && mask->defined()) && width <= 256 &&
      width == value.sym_size(3) && (!is_causal || query.sym_size(2) == key.sym_size(2)))
    return choice(at::SDPBackend::flash_attention);
  int64_t alignment = is_half ? 8 : 4;
  if (at::globalContext().userEnabledMemEfficientSDP() && query.sym_size(1) == key.sym_size(1) &&
      width % alignment == 0 && value.sym_size(3) % alignment == 0)
    return choice(at::SDPBackend::efficient_attention);
  return choice(at::SDPBackend::math);
}

}  // namespace

extern "C" {

void install(int is_cuda, int devices, decltype(listener) callback) {
  kind = is_cuda ? c10::kCUDA : c10::kPrivateUse1;
  count = devices;
  listener = callback;
  c10::impl::DeviceGuardImplRegistrar(kind, &guard);
  c10::SetAllocator(kind, &memory);
  if (is_cuda) {
    // torch makes its hooks once, while it is imported. They hold nothing but a table of functions.
    static_assert(sizeof(CudaHooks) == sizeof(at::CUDAHooksInterface));
    new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) CudaHooks;
    at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(&choose_attention);
  } else {
    at::RegisterPrivateUse1HooksInterface(new Hooks<at::PrivateUse1HooksInterface>);
    at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_attention);
  }
}

// Makes the new CPU tensor `blank` show the memory of `source`, on device `index` or, for -1, on the host.
void point(c10::TensorImpl* blank, c10::TensorImpl* source, int index, int keeps_alive) {
  Device device = index < 0 ? Device(c10::kCPU) : Device(kind, index);
  const c10::Storage& storage = source->storage();
  auto data = keeps_alive ? lease(storage, device) : c10::DataPtr(const_cast<void*>(storage.data()), device);
  c10::Allocator* allocator = index < 0 ? c10::GetCPUAllocator() : &memory;
  blank->_change_backend_component_keys(device);
  blank->set_storage_keep_dtype(
      c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(data), allocator, true));
  blank->set_sizes_and_strides(source->sizes(), source->strides(), source->storage_offset());
  blank->_set_conj(source->is_conj());
  blank->_set_neg(source->is_neg());
}

void poison_storage(c10::TensorImpl* tensor) {
  poison(const_cast<void*>(tensor->storage().data()), tensor->storage().nbytes());
}

void wrap_number(c10::TensorImpl* tensor) { tensor->set_wrapped_number(true); }
int current_device() { return current; }
int64_t current_stream() { return streams[current]; }
int64_t used_bytes(int index) { return used[index]; }
int64_t peak_bytes(int index) { return peak[index]; }
void reset_peak(int index) { peak[index] = used[index].load(); }
}
