/* Preloaded in place of at::accelerator::getAccelerator and isAccelerator. With no accelerator, autograd's
   backward pass asks the driver for no stream. */
int _ZN2at11accelerator14getAcceleratorEb(int checked) { return 0; }
int _ZN2at11accelerator13isAcceleratorEN3c1010DeviceTypeE(int type) { return 0; }
