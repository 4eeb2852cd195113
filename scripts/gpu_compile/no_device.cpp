// Autograd looks up a device guard and asks whether CUDA was built in, even for fake tensors. A CPU build of PyTorch
// has neither, and aborts. These stand in for them, and do nothing.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

struct IdleGuard final : c10::impl::DeviceGuardImplInterface {
  const c10::Device device{c10::kCUDA, 0};
  const c10::Stream stream{c10::Stream::DEFAULT, device};

  c10::DeviceType type() const override { return device.type(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return device; }
  c10::Device exchangeDevice(c10::Device) const override { return device; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Stream getStream(c10::Device) const override { return stream; }
  c10::Stream getDefaultStream(c10::Device) const override { return stream; }
  c10::Stream exchangeStream(c10::Stream) const override { return stream; }
  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

struct IdleHooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return false; }
};

}  // namespace

extern "C" void install() {
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, new IdleGuard());
  // The hooks cannot be registered again, so the existing object is rebuilt in place. IdleHooks adds no field.
  auto& hooks = const_cast<at::CUDAHooksInterface&>(at::detail::getCUDAHooks());
  new (&hooks) IdleHooks();
}
